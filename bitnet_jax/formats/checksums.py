"""Telling whether an export is still as it was written.

Changed weights are refused. People do edit the other parts, such as a chat template, so those load with a warning.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bitnet_jax.errors import InputError
from bitnet_jax.formats.tensor_files import Tensor, damaged, json_bytes, opened, read_json
from bitnet_jax.system.storage import json_checksum

log = logging.getLogger(__name__)

EXPORT_FILE = "bitnet_export.json"
SEAL_KEY = "bitnet_jax.sha256"
BLANK_SEAL = "0" * 3 * 64
"""Room for three hashes: of the header, of the tensors' names and types, and of their content."""


def sha256_of(path: Path, start: int = 0) -> str | None:
    if not path.is_file():
        return None
    with opened(path) as file:
        file.seek(start)
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_export_file(folder: Path, description: Mapping[str, Any], names: Iterable[str]) -> None:
    content = json.loads(json_bytes({**description, "files": {name: sha256_of(folder / name) for name in names}}))
    (folder / EXPORT_FILE).write_bytes(json_bytes(content | {"crc32": json_checksum(content)}))


def exported_files(folder: Path) -> dict[str, str]:
    """The SHA-256 that each file had when it was exported."""
    files = read_json(folder / EXPORT_FILE).get("files")
    if not isinstance(files, dict) or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
        raise damaged(folder / EXPORT_FILE, "it must list files in its own folder")
    return files


def check_export(folder: Path, weights: str) -> None:
    """Compare a folder's file of `weights`, and its settings, with what was exported. Other folders pass."""
    if not (folder / EXPORT_FILE).exists():
        return
    files, content = exported_files(folder), read_json(folder / EXPORT_FILE)
    if (folder / weights).exists() and sha256_of(folder / weights) != files.get(weights):
        raise InputError(
            f"{folder / weights} doesn't match its checksum in {EXPORT_FILE}, so one of them is damaged. Download "
            f"or export the model again. If you replaced the weights yourself, delete {EXPORT_FILE}."
        )
    changed = [name for name in files if name not in (weights, "README.md") and sha256_of(folder / name) != files[name]]
    if "crc32" in content and content.pop("crc32") != json_checksum(content):
        changed.append(EXPORT_FILE)
    if changed:
        warn_of_change(f"{', '.join(changed)} in {folder}")


def warn_of_change(what: str) -> None:
    log.warning("%s changed after the export. If that wasn't your edit, download or export the model again.", what)


def seal(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill in the blank seal of a file that has just been written."""
    header, key = _header(path, tensors), SEAL_KEY.encode()
    with path.open("rb+") as file:
        file.seek(header.index(BLANK_SEAL.encode(), header.rindex(key)))
        file.write("".join(_hashes(path, header, tensors)).encode())


def check_seal(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """llama.cpp's tools copy the seal when they edit the header or requantize, and such a file is no damaged one."""
    if not (tensors and isinstance(stored := metadata.get(SEAL_KEY), str)):
        return
    found = _hashes(path, _header(path, tensors).replace(stored.encode(), BLANK_SEAL.encode()), tensors)
    same_header, same_types, same_content = (each in stored for each in found)
    if same_types and not same_content:
        raise damaged(path, "its tensors don't match their checksum")
    if not (same_header and same_types):
        warn_of_change(f"The {'metadata' if same_types else 'tensors'} of {path}")


def _header(path: Path, tensors: Mapping[str, Tensor]) -> bytes:
    with opened(path) as file:
        header: bytes = file.read(min(tensor.offset for tensor in tensors.values()))
    return header


def _hashes(path: Path, header: bytes, tensors: Mapping[str, Tensor]) -> list[str]:
    types = " ".join(f"{name} {tensor.type}" for name, tensor in tensors.items()).encode()
    return [*(hashlib.sha256(each).hexdigest() for each in (header, types)), sha256_of(path, len(header)) or ""]
