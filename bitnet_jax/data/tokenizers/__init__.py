"""Tokenizers: byte-level BPE, bytes, characters, and other people's."""
