"""Plain bytes -> text. An encoding is taken from a byte-order mark or from the user, and never guessed."""

import codecs
import re
from typing import cast

from bitnet_jax.data.reading.options import FileReading

MARK_ERRORS = "bitnet_jax.mark"
"""Decodes a bad byte to a lone surrogate. The error then surfaces with the record that holds it, which has a line."""

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_BINARY_SIGNATURE = re.compile(
    rb"%PDF-\d|\x89PNG|\xff\xd8\xff|GIF8[79]a|PK\x03\x04|\x7fELF|\xd0\xcf\x11\xe0|PAR1\x15|\x93NUMPY"
    rb"|.{257}ustar[\0 ][0 ]",
    re.DOTALL,
)
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\v\f\r\x1a\x1b"))
_SNIFFED_BYTES = 4096


def _mark(error: UnicodeError) -> tuple[str, int]:
    error = cast(UnicodeDecodeError, error)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(MARK_ERRORS, _mark)


def is_binary(head: bytes, encoding: str | None) -> bool:
    head = head[:_SNIFFED_BYTES]
    if _BINARY_SIGNATURE.match(head):
        return True
    if _marked_encoding(head) or _unmarked_utf16(head) or _is_wide(encoding or "utf-8"):
        return False
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return b"\0" in head or controls > len(head) / 100
    return controls > len(head) / 4


def choose_encoding(head: bytes, reading: FileReading) -> str:
    if marked := _marked_encoding(head):
        return marked
    chosen = codecs.lookup(reading.options.encoding or "utf-8").name
    likely = _unmarked_utf16(head[:_SNIFFED_BYTES])
    if head and (chosen in ("utf-16", "utf-32") or (likely and not _is_wide(chosen))):
        advice = f"Set data.encoding={likely or f'{chosen}-le'} if that is what it is, or save it as UTF-8."
        raise reading.error(1, f"the file isn't {chosen}, or lacks its byte-order mark. {advice}")
    return chosen


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def explain_surrogate(error: UnicodeEncodeError, reading: FileReading) -> str:
    """Why some text couldn't be written as UTF-8."""
    point = ord(error.object[error.start])
    if not 0xDC00 <= point <= 0xDCFF:
        return f"the text has \\u{point:04x}, which is half of a character. Repair the record."
    return (
        f"the byte 0x{point - 0xDC00:02X} isn't valid {reading.options.encoding or 'UTF-8'}. "
        "Set data.encoding to the file's encoding, such as cp1252, latin-1 or shift_jis."
    )


def _is_wide(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def _marked_encoding(head: bytes) -> str | None:
    return next((name for marks, name in _MARKS if head.startswith(marks)), None)


def _unmarked_utf16(head: bytes) -> str | None:
    """Latin text in UTF-16 is also valid UTF-8, with a NUL beside each letter."""
    for name, letters, zeros in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        controls = len(letters) - len(letters.translate(None, _CONTROL_BYTES))
        if len(zeros) > 1 and zeros.count(0) > len(zeros) / 2 and controls <= len(letters) / 20:
            return name
    return None
