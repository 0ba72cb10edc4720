"""Parquet, a batch of rows at a time, and only the requested columns."""

from typing import BinaryIO

from bitnet_jax.data.reading.fields import Records, explain_missing, template_of
from bitnet_jax.data.reading.options import FileReading, MissingFieldError
from bitnet_jax.data.rendering.messages import COMPANION_KEYS, CONVERSATION_KEYS
from bitnet_jax.errors import InputError, import_extra

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 1024


def parquet_records(handle: BinaryIO, size: int, reading: FileReading) -> Records:
    arrow = import_extra("pyarrow", "parquet", f"Reading {reading.path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {reading.path}")
    row, before = 0, reading.tally.file_bytes
    try:
        # Without a buffer size, a row group's whole column is loaded, and that may be the whole file.
        file = parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(file.schema_arrow.names, reading)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MOST_ROWS)
            for batch in file.iter_batches(rows, [index], columns, use_threads=False):
                for record in batch.to_pylist():
                    row += 1
                    yield row, record
                reading.tally.file_bytes = before + size * row // file.metadata.num_rows
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(
            f"{reading.path} is cut off, damaged or not Parquet ({error}). Download it again, or set data.format."
        ) from error


def _columns(names: list[str], reading: FileReading) -> list[str]:
    if reading.options.form != "text":
        return names
    is_chat = reading.renderer is not None and not set(CONVERSATION_KEYS).isdisjoint(names)
    columns = [name for name in names if name in (*CONVERSATION_KEYS, *COMPANION_KEYS)] if is_chat else []
    for key in template_of(reading.options).keys:
        column = key if key in names else key.partition(".")[0]
        if column not in names and is_chat:
            continue
        if column not in names:
            raise MissingFieldError(f"{reading.path}: {explain_missing(key, names)}")
        if names.count(column) > 1:
            raise InputError(f"{reading.path}: two columns are called {column!r}. Rename one.")
        columns.append(column)
    return list(dict.fromkeys(columns))
