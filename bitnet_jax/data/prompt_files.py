"""A file of prompts: lines of text, or records in any format that training reads."""

import dataclasses
import json
import logging
import re
import shutil
import sys
import tempfile
from pathlib import Path

from bitnet_jax.config import DataConfig
from bitnet_jax.data.reading.documents import read_documents
from bitnet_jax.data.reading.options import Tally
from bitnet_jax.data.rendering.messages import Conversation
from bitnet_jax.data.sources import evaluation_source
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

_NAME_THE_FIELD = (
    "Name the prompt's field, as in --set data.text_key=FIELD or data.text_key=messages.0.content, or a template "
    'such as "data.text_key=Q: {FIELD}\\nA:".'
)


def read_prompts(path: str, reading: DataConfig) -> list[Conversation]:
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


def _from_files(path: str, reading: DataConfig) -> list[Conversation]:
    source, prompts, tally = evaluation_source([path], reading), [], Tally()
    for file in source.files:
        is_text, parts = source.options.format_of(file) == "text", []
        options = dataclasses.replace(source.options, form="text" if is_text else "questions")
        for content, is_last in read_documents(file, options, tally):
            parts.append(content)
            if is_last and is_text:
                text, parts = b"".join(parts).decode(), []
                texts = [text] if options.separator else filter(str.strip, text.split("\n"))
                prompts += [Conversation([{"role": "user", "content": each}], []) for each in texts]
            elif is_last:
                prompts.append(Conversation(*json.loads(parts.pop())))
    if not prompts:
        raise InputError(f"{path} holds no prompt. Write one on each line.")
    for note in tally.notes():
        log.info(note)
    return prompts


def _from_standard_input(reading: DataConfig) -> list[Conversation]:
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
