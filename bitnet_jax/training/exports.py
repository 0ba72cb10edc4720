"""`run.export`: checked before a run starts, and written into its folder when it has finished."""

import logging
import tempfile
from pathlib import Path

from bitnet_jax.config import Config
from bitnet_jax.config.schema import FILE_FORMATS
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import StoredModel
from bitnet_jax.formats.exporting.destination import checked_destination
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.exporting.limits import check_exportable, check_peft
from bitnet_jax.formats.opening import open_model
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.runs.lock import Lock
from bitnet_jax.system.storage import Location
from bitnet_jax.training import hosts

log = logging.getLogger(__name__)

_RECORD = "written.json"
_RECORD_VERSION = 1


def check(config: Config, tokenizer: Tokenizer | None) -> None:
    if config.run.export:
        tokenizer = tokenizer or fixed_tokenizer(config.tokenizer)
    for format in config.run.export:
        try:
            check_exportable(config.model, tokenizer, format)
            if format == "peft":
                check_peft(config.model, config.lora)
        except InputError as error:
            raise InputError(f"{error}\nChange that, or take {format} out of run.export.") from error


def check_places(config: Config, folder: RunFolder) -> None:
    """Refuse now what would stop an export after all the training: an earlier one that has been edited."""
    for format in config.run.export:
        place = _place(folder, format)
        if place.local:
            checked_destination(place.local, is_folder=format not in FILE_FORMATS)
        elif format in _written(folder) and place.exists():
            with tempfile.TemporaryDirectory() as work:
                copy = Path(work, "export").resolve()
                for name in [""] if format in FILE_FORMATS else place.files():
                    Location(str(copy / name)).write((place / name if name else place).read())
                try:
                    checked_destination(copy, is_folder=format not in FILE_FORMATS)
                except InputError as error:
                    raise InputError(str(error).replace(str(copy), place.url)) from error


def write(config: Config, folder: RunFolder, weights_sha256: str, lock: Lock) -> None:
    """Write those that are missing, or are from before the run was extended. Every host must call this."""
    if not config.run.export:
        return

    def is_due(format: str) -> bool:
        return _written(folder).get(format) != weights_sha256 or not _place(folder, format).exists()

    def note(content: dict[str, str]) -> None:
        lock.confirm()
        (folder.exports / _RECORD).write_json(content, _RECORD_VERSION)

    due = hosts.from_primary(lambda: [format for format in dict.fromkeys(config.run.export) if is_due(format)])
    model = open_model(folder.root.url) if due else None  # Orbax restores on all the hosts or on none.
    if model is not None and hosts.is_primary():
        for format in due:
            others = {name: digest for name, digest in _written(folder).items() if name != format}
            note(others)  # In a bucket, an export that is cut short would otherwise pass for a whole one.
            _export(model, format, _place(folder, format))
            note(others | {format: weights_sha256})
            log.info("Exported the best checkpoint: %s", _place(folder, format))


def _written(folder: RunFolder) -> dict[str, str]:
    """For each format, the weights that the run had when it was exported."""
    record = folder.exports / _RECORD
    return record.read_json(_RECORD_VERSION) if record.exists() else {}


def _place(folder: RunFolder, format: str) -> Location:
    return folder.exports / FILE_FORMATS.get(format, format)


def _export(model: StoredModel, format: str, place: Location) -> None:
    if place.local:
        export(model, format, place.local)
        return
    with tempfile.TemporaryDirectory() as work:
        path = export(model, format, Path(work) / place.url.rpartition("/")[2])
        place.remove()
        for file in filter(Path.is_file, (path, *path.rglob("*"))):
            (place if file == path else place / file.relative_to(path).as_posix()).write(file.read_bytes())
