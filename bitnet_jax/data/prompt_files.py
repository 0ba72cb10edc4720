"""A file of prompts: lines of text, or records in any format that training reads."""

import dataclasses
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bitnet_jax.config import DataConfig
from bitnet_jax.data.files import InputFile
from bitnet_jax.data.reading.documents import read_documents
from bitnet_jax.data.reading.options import ReadOptions, Tally
from bitnet_jax.data.sources import evaluation_source
from bitnet_jax.errors import InputError

PROMPT_KEY = "prompt"
_NAME_THE_FIELD = (
    "Name the prompt's field, as in --set data.text_key=FIELD or data.text_key=messages.0.content, or a template "
    'such as "data.text_key=Q: {FIELD}\\nA:".'
)


def read_prompts(path: str, reading: DataConfig) -> list[str]:
    """A blank line holds none. With `data.separator`, a prompt in a text file may have several lines."""
    if reading.prompt_key or reading.packing != DataConfig.packing:
        raise InputError(f"data.prompt_key and data.packing are for text that is scored. {_NAME_THE_FIELD}")
    try:
        return _from_standard_input(reading) if path == "-" else _from_files(path, reading)
    except InputError as error:
        # The readers' advice on a missing field is for training, and would make the answer part of the prompt.
        if found := re.match(r"(.* The fields are: .*?\.) [A-Z]", str(error)):
            raise InputError(f"{found[1]} {_NAME_THE_FIELD}") from error
        raise


def _from_files(path: str, reading: DataConfig) -> list[str]:
    source, prompts = evaluation_source([path], reading), []
    for file in source.files:
        options = source.options
        if options.format_of(file) == "text" and options.separator is None:
            prompts += [line for text in _documents(file, options) for line in text.split("\n") if line.strip()]
        else:
            prompts += _documents(file, _with_a_key_that_is_there(file, options))
    if not prompts:
        raise InputError(f"{path} holds no prompt. Write one on each line.")
    return prompts


def _documents(file: InputFile, options: ReadOptions) -> Iterator[str]:
    parts = []
    for content, is_last in read_documents(file, options, Tally()):
        parts.append(content)
        if is_last:
            yield b"".join(parts).decode()
            parts = []


def _with_a_key_that_is_there(file: InputFile, options: ReadOptions) -> ReadOptions:
    """`text`, if the first record has that and no `prompt`."""
    for key in (PROMPT_KEY, DataConfig.text_key) if options.text_key == PROMPT_KEY else ():
        with suppress(InputError):
            next(_documents(file, dataclasses.replace(options, text_key=key, skip_bad_records=False)), None)
            return dataclasses.replace(options, text_key=key)
    return options


def _from_standard_input(reading: DataConfig) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "prompts")).open("w+b") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
            copy.seek(0)
            is_json = copy.read(64).translate(None, b" \t\r\n\xef\xbb\xbf").startswith((b'{"', b'[{"'))
        if is_json and reading.format == "auto":
            reading = dataclasses.replace(reading, format="jsonl")
        try:
            return _from_files(str(path), reading)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "Standard input")) from error
