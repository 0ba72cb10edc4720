"""Parquet, a batch of rows at a time, and only the requested columns."""

from typing import Any, BinaryIO

from bitnet_jax.data.reading.conversations import ANSWER_KEYS, CONVERSATION_KEYS
from bitnet_jax.data.reading.fields import Records, explain_missing, template_of
from bitnet_jax.data.reading.options import FileReading, MissingFieldError
from bitnet_jax.data.rendering.messages import MARKS_OF_BAD
from bitnet_jax.errors import InputError, import_extra

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 1024
_PADDED_KEYS = ("tool_calls", "function_call", "tools", "functions", "chat_template_kwargs")


def parquet_records(handle: BinaryIO, size: int, reading: FileReading) -> Records:
    arrow = import_extra("pyarrow", "parquet", f"Reading {reading.path}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {reading.path}")
    row, before = 0, reading.tally.file_bytes
    try:
        # Without a buffer size, a row group's whole column is loaded, and that may be the whole file.
        file = parquet.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
        columns = _columns(file.schema_arrow.names, reading)
        is_padded = any(key in str(file.schema_arrow) for key in _PADDED_KEYS)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MOST_ROWS)
            for batch in file.iter_batches(rows, [index], columns, use_threads=False):
                for record in batch.to_pylist():
                    row += 1
                    yield row, _without_padding(record) if is_padded else record
                reading.tally.file_bytes = before + size * row // file.metadata.num_rows
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(
            f"{reading.path} is cut off, damaged or not Parquet ({error}). Download it again, or set data.format."
        ) from error


def _without_padding(value: Any, is_padded: bool = False) -> Any:
    """Parquet gives each call every argument that any call has, and fills them with null."""
    if isinstance(value, dict):
        kept = ((key, each) for key, each in value.items() if each is not None or not is_padded)
        return {key: _without_padding(each, is_padded or key in _PADDED_KEYS) for key, each in kept}
    return [_without_padding(each, is_padded) for each in value] if isinstance(value, list) else value


def _columns(names: list[str], reading: FileReading) -> list[str]:
    """Plain text needs only its own columns. A conversation's parts may be in any."""
    may_converse = reading.renderer and not {*CONVERSATION_KEYS, *ANSWER_KEYS}.isdisjoint(names)
    if reading.options.form != "text" or may_converse:
        columns = names
    else:
        keys = [*template_of(reading.options).keys, *({*MARKS_OF_BAD} & {*names} if reading.options.prompt_key else ())]
        columns = [key if key in names else key.partition(".")[0] for key in keys]
    for column in columns:
        if column not in names:
            raise MissingFieldError(f"{reading.path}: {explain_missing(column, names)}")
        if names.count(column) > 1:
            raise InputError(f"{reading.path}: two columns are called {column!r}. Rename one.")
    return list(dict.fromkeys(columns))
