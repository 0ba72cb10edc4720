"""`tokenizer.path` -> the tokenizer's files, from a file, a folder or the Hugging Face Hub."""

import codecs
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bitnet_jax.data.tokenizers.base import DESCRIPTION_FILE
from bitnet_jax.data.tokenizers.bpe import MODEL_FILE
from bitnet_jax.data.tokenizers.pretrained import CONFIG_FILE, JSON_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE
from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_read_errors
from bitnet_jax.system.hub import hub_file

_MODEL_NAMES = (JSON_FILE, MODEL_FILE, "spiece.model", "sentencepiece.bpe.model")
_COMPANIONS = (CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE)
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_LARGEST_FILE_BYTES = 256 << 20

_Locate = Callable[[str], Path | None]


def fetch_files(location: str) -> dict[str, bytes]:
    """The content of each file, under the name that it has in a stored tokenizer."""
    path = Path(location).expanduser()
    if path.is_file():
        content = _read(path) or b""
        is_json = path.suffix.lower() == ".json" or content.removeprefix(codecs.BOM_UTF8).startswith(b"{")
        # Only a file with a standard name is read with the files beside it, which may belong to another tokenizer.
        companions = _read_all(_COMPANIONS, path.parent.joinpath) if path.name in _MODEL_NAMES else {}
        return companions | {JSON_FILE if is_json else MODEL_FILE: content}
    if path.is_dir():
        in_run = path / "tokenizer"
        locate: _Locate = (in_run if (in_run / DESCRIPTION_FILE).is_file() else path).joinpath
        if own := _read_all((DESCRIPTION_FILE,), locate):
            return own | _read_all((JSON_FILE, MODEL_FILE, *_COMPANIONS), locate)
    elif (name := _HUB_NAME.fullmatch(location)) and path.suffix not in (".json", ".model"):
        locate = partial(hub_file, name[1], revision=name[2])
    else:
        raise InputError(f"tokenizer.path={location} doesn't exist. Name a file, a folder or a Hugging Face model.")
    for model in _MODEL_NAMES:
        if (found := _read(locate(model))) is not None:
            return _read_all(_COMPANIONS, locate) | {model if model == JSON_FILE else MODEL_FILE: found}
    raise InputError(f"{location} has no {JSON_FILE} or {MODEL_FILE}. Check the name in tokenizer.path.")


def _read_all(names: tuple[str, ...], locate: _Locate) -> dict[str, bytes]:
    return {name: content for name in names if (content := _read(locate(name))) is not None}


def _read(path: Path | None) -> bytes | None:
    with explain_read_errors(path):
        if path is None or not path.exists():
            return None
        if path.stat().st_size > _LARGEST_FILE_BYTES:
            raise InputError(f"{path} is too large to be a tokenizer. Check tokenizer.path.")
        return path.read_bytes()
