"""Plain text: one document, or many with a separator between them. It streams, however long a line is."""

import codecs
import logging
from collections.abc import Iterator
from typing import BinaryIO

from bitnet_jax.data.reading.decoding import MARK_ERRORS, explain_surrogate
from bitnet_jax.data.reading.options import FileReading, Part
from bitnet_jax.data.tokenizers.base import END_OF_TEXT

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 18
_SURROGATE_LEAD = b"\xed"  # bad bytes become surrogates, which start with this byte; little else does


def text_documents(stream: BinaryIO, encoding: str, reading: FileReading) -> Iterator[Part]:
    options = reading.options
    separator, blocks = (options.separator or "").encode(), _utf8_blocks(stream, encoding)
    if not options.keep_line_ends:
        separator, blocks = _with_lf(separator), _lf_blocks(blocks)
    line, separator_lines = 1, separator.count(b"\n")
    # A document that may yet be skipped is held back, up to the size of a record.
    held: list[bytes] = []
    size, is_bad, line_ends = 0, False, b""
    for content, ends in _split(blocks, separator, reading) if separator else _whole(blocks, reading):
        if _SURROGATE_LEAD in content and not is_bad:
            is_bad = _check_bytes(content, line, size, reading)
        line += content.count(b"\n") + ends * separator_lines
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


def _check_bytes(content: bytes, line: int, size_before: int, reading: FileReading) -> bool:
    """Whether the document is to be skipped for a bad byte in this part of it."""
    text = content.decode(errors="surrogatepass")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        place, problem = line + text.count("\n", 0, error.start), explain_surrogate(error, reading)
        if size_before > reading.options.max_record_bytes:
            raise reading.error(place, problem) from None
        reading.reject(place, problem)
        return True
    return False


def _utf8_blocks(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    """Whole characters, with bad bytes marked. Valid UTF-8 is passed on as it came, which saves encoding it again."""
    decoder = codecs.getincrementaldecoder(encoding)(MARK_ERRORS)
    is_last = False
    while not is_last:
        block = stream.read(BLOCK_BYTES)
        is_last = not block
        if encoding == "utf-8" and not decoder.getstate()[0] and _is_utf8(block):
            yield block
        else:
            yield decoder.decode(block, is_last).encode(errors="surrogatepass")


def _is_utf8(block: bytes) -> bool:
    try:
        return block.isascii() or bool(block.decode())
    except UnicodeDecodeError:
        return False


def _with_lf(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


def _lf_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    after_cr = False
    for block in filter(None, blocks):
        yield _with_lf(block.removeprefix(b"\n") if after_cr else block)
        after_cr = block.endswith(b"\r")


def _whole(blocks: Iterator[bytes], reading: FileReading) -> Iterator[Part]:
    for index, block in enumerate(blocks):
        if index == 0 and block.count(END_OF_TEXT.encode()) > 1:
            log.warning(
                f"{reading.path} has {END_OF_TEXT} in it, which is read as text. "
                f"If it separates documents, set data.separator='{END_OF_TEXT}'."
            )
        yield block, False
    yield b"", True


def _split(blocks: Iterator[bytes], separator: bytes, reading: FileReading) -> Iterator[Part]:
    rest, is_empty, is_found = b"", True, False
    for block in filter(None, blocks):
        *ended, rest = (rest + block).split(separator)
        is_empty, is_found = False, is_found or bool(ended)
        for content in ended:
            yield content, True
        settled = max(len(rest) - len(separator), 0)  # what follows may be the start of a separator
        while settled and rest[settled] & 0xC0 == 0x80:  # inside a character
            settled -= 1
        yield rest[:settled], False
        rest = rest[settled:]
    if not (is_empty or is_found):
        log.warning(f"{reading.path} doesn't have the separator {separator.decode()!r}, so it is one document.")
    yield rest, True
