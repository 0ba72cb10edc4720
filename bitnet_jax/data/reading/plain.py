"""Plain text: one document, or many with a separator between them. It streams, however long a line is."""

import logging
from collections.abc import Iterator
from typing import TextIO

from bitnet_jax.data.reading.decoding import explain_surrogate
from bitnet_jax.data.reading.options import Part, Reading
from bitnet_jax.data.tokenizers.base import END_OF_TEXT

logger = logging.getLogger(__name__)

BLOCK_CHARACTERS = 1 << 18

_Stretch = tuple[str, bool]


def text_documents(text: TextIO, reading: Reading) -> Iterator[Part]:
    options = reading.options
    separator = options.separator
    if separator and not options.keep_line_ends:
        separator = separator.replace("\r\n", "\n").replace("\r", "\n")
    stretches = _split(text, separator, reading) if separator else _whole(text, reading)
    line, separator_lines = 1, (separator or "").count("\n")
    # A document that may yet be skipped is held back, up to the size of a record.
    held: list[bytes] = []
    size, is_bad, line_ends = 0, False, b""
    for stretch, ends in stretches:
        try:
            content = stretch.encode()
        except UnicodeEncodeError as error:
            place, problem = line + stretch.count("\n", 0, error.start), explain_surrogate(error, reading)
            if size > options.max_record_bytes:
                raise reading.error(place, problem) from None
            if not is_bad:
                reading.reject(place, problem)
            content, is_bad = b"", True
        line += stretch.count("\n") + ends * separator_lines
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


def _whole(text: TextIO, reading: Reading) -> Iterator[_Stretch]:
    is_first = True
    while block := text.read(BLOCK_CHARACTERS):
        if is_first and block.count(END_OF_TEXT) > 1:
            logger.warning(
                f"{reading.path} has {END_OF_TEXT} in it, which is read as text. "
                f"If it separates documents, set data.separator='{END_OF_TEXT}'."
            )
        is_first = False
        yield block, False
    yield "", True


def _split(text: TextIO, separator: str, reading: Reading) -> Iterator[_Stretch]:
    rest, blocks, is_found = "", 0, False
    while block := text.read(BLOCK_CHARACTERS):
        *ended, rest = (rest + block).split(separator)
        blocks, is_found = blocks + 1, is_found or bool(ended)
        for stretch in ended:
            yield stretch, True
        settled = max(len(rest) - len(separator) + 1, 0)  # what follows may be the start of a separator
        yield rest[:settled], False
        rest = rest[settled:]
    if blocks and not is_found:
        logger.warning(f"{reading.path} doesn't have the separator {separator!r}, so it is one document.")
    yield rest, True
