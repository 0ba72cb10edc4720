"""Plain text: one document, or many with a separator between them. It streams, however long a line is."""

import logging
from collections.abc import Iterator
from typing import TextIO

from bitnet_jax.data.reading.decoding import explain_surrogate, with_lf
from bitnet_jax.data.reading.options import FileReading, Part
from bitnet_jax.data.tokenizers.base import END_OF_TEXT

log = logging.getLogger(__name__)

BLOCK_CHARACTERS = 1 << 18


def text_documents(text: TextIO, reading: FileReading) -> Iterator[Part]:
    options = reading.options
    separator = options.separator or ""
    separator = separator if options.keep_line_ends else with_lf(separator)
    blocks = iter(lambda: text.read(BLOCK_CHARACTERS), "")
    line, separator_lines = 1, separator.count("\n")
    # A document that may yet be skipped is held back, up to the size of a record.
    held: list[bytes] = []
    size, is_bad, line_ends = 0, False, b""
    for part, ends in _split(blocks, separator, reading) if separator else _whole(blocks, reading):
        try:
            content = b"" if is_bad else part.encode()
        except UnicodeEncodeError as error:
            place, problem = line + part.count("\n", 0, error.start), explain_surrogate(error, reading)
            if size > options.max_record_bytes:  # too late to skip it
                raise reading.error(place, problem) from None
            reading.reject(place, problem)
            content, is_bad = b"", True
        line += part.count("\n") + ends * separator_lines
        if separator:  # the line ends around a separator belong to it
            padded = line_ends + content if size else content.lstrip(b"\r\n")
            content = padded.rstrip(b"\r\n")
            line_ends = padded[len(content) :]
        if not is_bad:
            size += len(content)
            held.append(content)
            if ends or not options.skip_bad_records or size > options.max_record_bytes:
                yield b"".join(held), ends
                held.clear()
        if ends:
            held, size, is_bad, line_ends = [], 0, False, b""


def _whole(blocks: Iterator[str], reading: FileReading) -> Iterator[tuple[str, bool]]:
    for index, block in enumerate(blocks):
        if index == 0 and block.count(END_OF_TEXT) > 1:
            log.warning(
                f"{reading.path} has {END_OF_TEXT} in it, which is read as text. "
                f"If it separates documents, set data.separator='{END_OF_TEXT}'."
            )
        yield block, False
    yield "", True


def _split(blocks: Iterator[str], separator: str, reading: FileReading) -> Iterator[tuple[str, bool]]:
    rest, is_found = "", False
    for block in blocks:
        *ended, rest = (rest + block).split(separator)
        is_found = is_found or bool(ended)
        yield from ((part, True) for part in ended)
        yield rest[: -len(separator)], False  # what follows may be the start of a separator
        rest = rest[-len(separator) :]
    if rest and not is_found:
        log.warning(f"{reading.path} doesn't have the separator {separator!r}, so it is one document.")
    yield rest, True
