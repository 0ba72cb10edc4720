"""A file -> its documents, whatever its format, compression and encoding."""
