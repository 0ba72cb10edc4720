"""A file -> its documents, whatever its format, compression and encoding."""

from bitnet_jax.data.reading.documents import read_documents
from bitnet_jax.data.reading.options import ReadOptions, Tally

__all__ = ["ReadOptions", "Tally", "read_documents"]
