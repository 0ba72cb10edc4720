"""From a MODEL argument to the reader for its format."""

import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bitnet_jax.core.quant import Quantizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import generated
from bitnet_jax.formats.gguf.reader import open_gguf
from bitnet_jax.formats.hf import peft
from bitnet_jax.formats.hf.hub import HUB_NAME, download
from bitnet_jax.formats.hf.reader import CONFIG_FILE, open_transformers
from bitnet_jax.formats.run_folder import open_adapted_run, open_run
from bitnet_jax.formats.tensor_files import read_json
from bitnet_jax.lora.identity import check_base, check_same_base, identity_of, read_base
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.forks import refuse_forked_child
from bitnet_jax.system.storage import Location
from bitnet_jax.weights.latent import effective_weights, from_latent
from bitnet_jax.weights.stored import BaseIdentity, Projection, StoredModel

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]

_CHOICES = "Name the folder of a run, a transformers folder, a GGUF file, or a Hugging Face model as OWNER/MODEL."
_NAME_THE_BASE = "Name the base with --base, or base= in Python."
LATENT_PREFIX = "latent:"
_FALCON_E = re.compile(r"\b(falcon-e|prequantized)\b", re.IGNORECASE)


def open_model(model: Name, checkpoint: str | int = "best", base: Name | None = None) -> StoredModel:
    """A run folder, a transformers or PEFT folder, a GGUF file, a Hugging Face name or a `random:` model.

    `latent:` before a float checkpoint's name makes it ternary. Only a run has checkpoints.
    Adapters name their base; `base` says where it is now, if it has moved.
    """
    refuse_forked_child()
    origin = os.fspath(model)
    found = _find(origin, checkpoint)
    if (trained_on := _base_of(found)) is None:
        if base is not None:
            raise InputError(f"{origin} has no adapters, so it has no base. Leave that out.")
        return _open_whole(found, origin, checkpoint)
    stored, identity = _open_base(trained_on, trained_on.origin if base is None else os.fspath(base), origin)
    if isinstance(found, RunFolder):
        return open_adapted_run(found, checkpoint, stored, identity)
    assert found is not None
    return peft.with_peft_adapters(stored, found, identity)


def open_file(path: Path, origin: str) -> StoredModel:
    """A transformers folder or a GGUF file, as it stands."""
    return open_transformers(path, origin.rstrip("/")) if path.is_dir() else open_gguf(path)


def find_pinned(model: str, is_wanted: Callable[[StoredModel], bool]) -> StoredModel | None:
    """A checkpoint that the run `model` keeps because something depends on it. The run's best may have moved on."""
    found = _find(model, "best")
    if not isinstance(found, RunFolder):
        return None
    for step in CheckpointFolder(found.checkpoints).pinned():
        with suppress(InputError):  # A damaged one may well be another's.
            if is_wanted(stored := open_model(model, step)):
                return stored
    return None


def find_base(model: str, identity: BaseIdentity) -> StoredModel | None:
    """The pinned checkpoint of the run `model` that has this identity."""

    def is_base(stored: StoredModel) -> bool:
        return stored.stamp == identity.stamp or not set(identity.fingerprints).isdisjoint(
            read_base(stored).fingerprints
        )

    return find_pinned(model, is_base)


def _find(origin: str, checkpoint: str | int) -> RunFolder | Path | None:
    """None for a generated model."""
    if origin.startswith(LATENT_PREFIX):
        return _find_latent(origin.removeprefix(LATENT_PREFIX), checkpoint)
    is_generated = origin.startswith(generated.PREFIX)
    if not (is_generated or origin.startswith("hf://")):
        folder = RunFolder(Location.of(origin))
        if folder.is_run():
            return folder
        if folder.root.local is None:
            raise InputError(f"{origin} has no run.json, and only a run is read from a bucket. Copy it to a disk.")
    path = Path(origin).expanduser()
    if not is_generated:
        # If its first part is a folder here, it is a mistyped path such as runs/name, and not a Hub name.
        name = None if path.exists() or (path.parts and Path(path.parts[0]).is_dir()) else HUB_NAME.fullmatch(origin)
        if not (name or path.exists()):
            raise InputError(f"{origin} doesn't exist. {_CHOICES}")
        if path.is_dir() and not ((path / CONFIG_FILE).exists() or (path / peft.ADAPTER_CONFIG).exists()):
            raise InputError(f"{origin} has no run.json or {CONFIG_FILE}. {_CHOICES}")
    if checkpoint != "best":
        raise InputError(f"{origin} isn't a run, so it has no checkpoint {checkpoint}. Leave that out.")
    return None if is_generated else (download(name) if name else path).absolute()


def _find_latent(name: str, checkpoint: str | int) -> Path:
    found = _find(name, checkpoint) if name and not name.startswith(LATENT_PREFIX) else None
    if not isinstance(found, Path) or _base_of(found):
        raise InputError(
            f"{LATENT_PREFIX} goes before the name of a float transformers folder or GGUF file, and {name!r} "
            "isn't one. Leave it out."
        )
    return found


def _open_whole(found: RunFolder | Path | None, origin: str, checkpoint: str | int) -> StoredModel:
    if found is None:
        return generated.open_generated(origin)
    if isinstance(found, RunFolder):
        return open_run(found, checkpoint)
    name = origin.removeprefix(LATENT_PREFIX)
    stored = open_file(found, name)
    if name != origin:
        return as_latent(stored, name)
    warn_if_latent(stored, found, name)
    return stored


def _base_of(found: RunFolder | Path | None) -> BaseIdentity | None:
    if isinstance(found, RunFolder):
        recorded = found.read_record().base
        return BaseIdentity(**recorded) if recorded else None
    return peft.read_base_identity(found) if found and (found / peft.ADAPTER_CONFIG).exists() else None


def _open_base(trained_on: BaseIdentity, name: str, adapters: str) -> tuple[StoredModel, BaseIdentity]:
    try:
        found = _find(name, "best") if name else None
        is_whole = not _base_of(found) or (isinstance(found, RunFolder) and found.read_config().lora.ternary)
        if not (name and is_whole):
            raise InputError(f"{name} holds adapters itself." if name else "They don't say what it is.")
        stored = find_base(name, trained_on) or open_model(name)
        check_base(stored)
    except InputError as error:
        raise InputError(f"{adapters} holds adapters, which need their base. {error} {_NAME_THE_BASE}") from error
    if not trained_on.fingerprints:
        log.warning("%s has no fingerprint of its base, so only its shapes are checked against %s.", adapters, name)
        return stored, identity_of(stored, [])
    is_untouched = stored.stamp is not None and stored.stamp == trained_on.stamp
    identity = identity_of(stored, trained_on.fingerprints) if is_untouched else read_base(stored)
    check_same_base(trained_on, identity, _NAME_THE_BASE)
    return stored, identity


def as_latent(floats: StoredModel, name: str) -> StoredModel:
    """Quantized as BitNet b1.58 is. `name` is the model's, without the prefix."""
    if floats.config.weights != "float":
        raise InputError(f"{name} already loads as ternary. Leave out {LATENT_PREFIX}")

    def projection(layer: int, which: str) -> Projection:
        return from_latent(effective_weights(floats.projection(layer, which)), Quantizer())

    path = Path(name).expanduser()
    return dataclasses.replace(
        floats,
        origin=LATENT_PREFIX + (str(path.resolve()) if path.exists() else name),  # Adapters find their base by it.
        config=dataclasses.replace(floats.config, weights="ternary"),
        projection=projection,
        stamp=hashlib.sha256(f"{LATENT_PREFIX}{floats.stamp}".encode()).hexdigest(),
    )


def warn_if_latent(stored: StoredModel, path: Path, name: str) -> None:
    if stored.config.weights != "float":
        return
    content = read_json(path / CONFIG_FILE) if path.is_dir() else {}
    if content.get("is_bitnet_config") or _FALCON_E.search(f"{name} {content.get('_name_or_path')}"):
        log.warning(
            "%s seems to hold latent weights, as Falcon-E's revision prequantized does. As a float model, those write "
            "gibberish. To make them ternary, name it %s.",
            name,
            LATENT_PREFIX + name,
        )
