"""The layer store: a base's packed layers, a file each, with layer i in folder i mod n.

Each folder holds its share in a sub-folder named after the base, with a copy of the manifest: the base's fingerprints
and every layer's SHA-256.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitnet_jax.config import ModelConfig
from bitnet_jax.core.model import Tree
from bitnet_jax.errors import InputError
from bitnet_jax.lora.identity import read_base
from bitnet_jax.lora.streaming.layout import LayerLayout
from bitnet_jax.system.console import format_bytes, showing_progress
from bitnet_jax.system.files import cache_folder, explain_write_errors, file_lock
from bitnet_jax.system.storage import Location
from bitnet_jax.weights.stored import StoredModel

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_WHERE = "in streaming.folders (or --stream-folder)"
_MANIFEST = "manifest.json"
_BUILDING = "building"  # A marker that distinguishes an interrupted build from a missing drive.


@dataclass(frozen=True)
class Store:
    folders: list[Path]
    layer_bytes: int
    checksums: list[str]
    fingerprints: list[str]
    float_type: str = "float32"

    def path(self, layer: int) -> Path:
        return _layer_path(self.folders, layer)

    def problem(self, layer: int, what: str) -> str:
        path = self.path(layer)
        if not path.parent.is_dir():
            return f"Can't read layer {layer}: {path.parent} is gone. Mount its drive, and run the same command again."
        return f"Layer {layer} of the store, {path}, {what}. {_rebuild_advice(self.folders)}"


def open_store(stored: StoredModel, roots: Sequence[str]) -> Store:
    """Find the model's store in `roots`, or in the cache if there are none, and build it if it isn't there."""
    if stored.stamp is None:
        raise InputError(f"{stored.origin} isn't in files, so a store of it couldn't be found again. Export it first.")
    places = [Path(root).expanduser().resolve() for root in roots] or [cache_folder()]
    key = ascii((stored.stamp, sorted(map(str, places))))
    folders = [place / f"layers-{hashlib.sha256(key.encode()).hexdigest()[:16]}" for place in places]
    if len(set(folders)) < len(folders):
        raise InputError(f"A folder is named twice {_WHERE}: {', '.join(roots)}. Name one on each drive.")
    if _needs_building(folders):
        where = " and ".join(map(str, folders))
        with explain_write_errors(f"the layer store in {where}", f"name other writable folders {_WHERE}"):
            folders[0].mkdir(parents=True, exist_ok=True)
            busy = f"Another process is building the layer store in {where}."
            unsupported = "Start no other run on it until the store is built."
            with file_lock(folders[0] / "lock", if_busy=busy, wait=True, if_unsupported=unsupported):
                if _needs_building(folders):  # Another process may have built it meanwhile.
                    _build(stored, LayerLayout.of(stored), folders)
    return _read(folders, stored.config)


def _layer_path(folders: Sequence[Path], layer: int) -> Path:
    return folders[layer % len(folders)] / f"layer-{layer:04d}.bin"


def _rebuild_advice(folders: Sequence[Path]) -> str:
    return f"To build the store again, delete {' and '.join(map(str, folders))}, and run the same command."


def _needs_building(folders: list[Path]) -> bool:
    is_unfinished = any((folder / _BUILDING).exists() for folder in folders)
    return is_unfinished or not any((folder / _MANIFEST).exists() for folder in folders)


def _read(folders: list[Path], config: ModelConfig) -> Store:
    manifests, layers = {}, config.layers
    for folder in folders:
        if not (folder / _MANIFEST).exists():
            raise InputError(
                f"A drive is missing: {folder.parent} should hold a share of the layers, in {folder.name}. Mount it, "
                f"or correct the folders {_WHERE}. {_rebuild_advice([other for other in folders if other.exists()])}"
            )
        try:
            manifests[folder] = Location(str(folder / _MANIFEST)).read_json(FORMAT_VERSION)
        except InputError as error:
            raise InputError(f"{error} {_rebuild_advice(folders)}") from error
    try:
        # The folders may be listed in another order than they were built in.
        by_drive = {manifest.pop("drive"): folder for folder, manifest in manifests.items()}
        store = Store([by_drive[drive] for drive in range(len(folders))], **manifests[folders[0]])
        agree = all(manifest == manifests[folders[0]] for manifest in manifests.values())
        layer_bytes = LayerLayout(config, store.float_type).size
        if not agree or (store.layer_bytes, len(store.checksums)) != (layer_bytes, layers):
            raise ValueError
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The store's manifests are damaged or don't agree. {_rebuild_advice(folders)}") from error
    for layer in range(layers):
        if not store.path(layer).is_file():
            raise InputError(store.problem(layer, "is missing"))
        if (size := store.path(layer).stat().st_size) != layer_bytes:
            raise InputError(store.problem(layer, f"is damaged: it has {size:,} bytes, not {layer_bytes:,}"))
    return store


def _build(stored: StoredModel, layout: LayerLayout, folders: list[Path]) -> None:
    layers, checksums = stored.config.layers, list[str]()
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _BUILDING).touch()
        for leftover in folder.glob("layer-*.bin"):
            leftover.unlink()
    _check_space(folders, layers, layout.size)
    log.info("Building the layer store, %s in %s.", format_bytes(layers * layout.size), ", ".join(map(str, folders)))

    def write(index: int, layer: Tree) -> None:
        block = layout.join(index, layer)
        with _layer_path(folders, index).open("wb") as file:
            file.write(block.data)
            checksums.append(hashlib.sha256(block.data).hexdigest())
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # The store would push everything else out of the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        report((index + 1) * layout.size)

    with showing_progress("Packing", layers * layout.size) as report:
        identity = read_base(stored, write)
    manifest = {"layer_bytes": layout.size, "checksums": checksums, "fingerprints": identity.fingerprints}
    if stored.config.weights == "float":
        manifest["float_type"] = layout.float_type
    for drive, folder in enumerate(folders):
        Location(str(folder / _MANIFEST)).write_json({"drive": drive, **manifest}, FORMAT_VERSION)
    for folder in folders:
        (folder / _BUILDING).unlink()


def _check_space(folders: list[Path], layers: int, layer_bytes: int) -> None:
    disks = [_layer_path(folders, layer).parent.stat().st_dev for layer in range(layers)]
    for folder in folders:
        needed, free = disks.count(folder.stat().st_dev) * layer_bytes, shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"The layer store needs {format_bytes(needed)} on the disk of {folder.parent}, which has "
                f"{format_bytes(free)} free. Free some space, or name other folders {_WHERE}."
            )
