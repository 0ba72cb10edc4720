"""A file -> its documents, whatever its format, compression and encoding."""

from bitnet_jax.data.reading.documents import read_documents
from bitnet_jax.data.reading.options import ReadCounts, ReadOptions

__all__ = ["ReadCounts", "ReadOptions", "read_documents"]
