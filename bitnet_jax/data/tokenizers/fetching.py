"""`tokenizer.path` -> the tokenizer's files, from a file, a folder or the Hugging Face Hub."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE
from bitnet_jax.data.tokenizers.pretrained import CONFIG_FILE, JSON_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE
from bitnet_jax.errors import InputError, import_extra

_MODEL_NAMES = (JSON_FILE, MODEL_FILE, "spiece.model", "sentencepiece.bpe.model")
_COMPANIONS = (CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE)
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_LARGEST_FILE_BYTES = 256 << 20

_Fetch = Callable[[str], bytes | None]


def fetch_files(location: str) -> dict[str, bytes]:
    """The files under the names that a stored tokenizer has them."""
    path = Path(location).expanduser()
    if path.is_file():
        content = _read(path) or b""
        is_json = path.suffix.lower() == ".json" or content.removeprefix(codecs.BOM_UTF8).startswith(b"{")
        # The files beside it may be another tokenizer's, unless it has the name that they go with.
        companions = _fetch_all(_COMPANIONS, _from_folder(path.parent)) if path.name in _MODEL_NAMES else {}
        return companions | {JSON_FILE if is_json else MODEL_FILE: content}
    if path.is_dir():
        in_run = path / "tokenizer"
        fetch = _from_folder(in_run if (in_run / DESCRIPTION_FILE).is_file() else path)
        if own := _fetch_all((DESCRIPTION_FILE,), fetch):
            return own | _fetch_all((JSON_FILE, MODEL_FILE, *_COMPANIONS), fetch)
    elif (name := _HUB_NAME.fullmatch(location)) and path.suffix not in (".json", ".model"):
        fetch = _from_hub(name[1], name[2])
    else:
        raise InputError(f"tokenizer.path={location} doesn't exist. Name a file, a folder or a Hugging Face model.")
    for model in _MODEL_NAMES:
        if (found := fetch(model)) is not None:
            return _fetch_all(_COMPANIONS, fetch) | {model if model == JSON_FILE else MODEL_FILE: found}
    raise InputError(f"{location} has no {JSON_FILE} or {MODEL_FILE}. Check the name in tokenizer.path.")


def _fetch_all(names: tuple[str, ...], fetch: _Fetch) -> dict[str, bytes]:
    return {name: content for name in names if (content := fetch(name)) is not None}


def _read(path: Path) -> bytes | None:
    try:
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise InputError(f"{path} is too large to be a tokenizer. Check tokenizer.path.")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check it and its permissions.") from error


def _from_folder(folder: Path) -> _Fetch:
    return lambda name: _read(folder / name)


def _from_hub(model: str, revision: str | None) -> _Fetch:
    purpose = f"tokenizer.path={model} isn't a file or a folder, and downloading it"
    hub, errors = (import_extra(module, "hf", purpose) for module in ("huggingface_hub", "huggingface_hub.errors"))

    def fetch(name: str) -> bytes | None:
        try:
            return _read(Path(hub.hf_hub_download(model, name, revision=revision)))
        except Exception as error:  # the client's exceptions differ from version to version
            # Offline, a file counts as absent only if the client's cache remembers that it is.
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            known = hub.try_to_load_from_cache(model, name, revision=revision) is not None if is_offline else True
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)  # a mirror's bare 404
            if isinstance(error, errors.EntryNotFoundError) and (known or status == 404):
                return None
            raise InputError(
                f"tokenizer.path={model} isn't a file or a folder, and the Hugging Face Hub didn't give its {name} "
                f"({str(error).strip().splitlines()[0]}). Check the name and the network; for a gated model, run: "
                "hf auth login"
            ) from error

    return fetch
