"""How far an offline W&B run got. Its file is a LevelDB log of protocol buffers, and W&B has no public reader."""

import importlib
import struct
from collections.abc import Iterator
from pathlib import Path

_BLOCK, _HEADER = 32768, 7
_WHOLE, _FIRST, _LAST = 1, 2, 4


def last_logged_step(file: Path) -> int:
    record_type = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    records = map(record_type.FromString, _records(file.read_bytes()))
    return max((record.history.step.num for record in records if record.HasField("history")), default=0)


def _records(content: bytes) -> Iterator[bytes]:
    """The complete records. The file starts with a header that has the same length as a fragment's."""
    position, record = _HEADER, b""
    while position + _HEADER <= len(content):
        if (room := -position % _BLOCK) and room < _HEADER:
            position += room
            continue
        length, kind = struct.unpack_from("<HB", content, position + 4)
        start, position = position + _HEADER, position + _HEADER + length
        if position > len(content):
            return
        record = (b"" if kind in (_WHOLE, _FIRST) else record) + content[start:position]
        if kind in (_WHOLE, _LAST):
            yield record
