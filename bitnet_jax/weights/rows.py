"""Reading an embedding or a head a slice at a time, so that neither is ever in memory whole."""

from collections.abc import Iterator

_CHUNK_ROWS = 1024


def row_ranges(rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK_ROWS, rows)) for start in range(0, rows, _CHUNK_ROWS))
