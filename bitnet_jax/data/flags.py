"""What the token cache notes of a token, in the bits above its id."""

import numpy as np

PROMPT_FLAG = 1 << 30
"""The token is read, and the loss leaves it out."""
# Only a stream of records has these.
OPENS_SEQUENCE = 1 << 29
"""The token sees none before it."""
OPENS_RECORD = 1 << 28
OPENS_TEXT = 1 << 27
"""The record is plain text, which may be cut."""
FIELD_BYTE = 1 << 26
"""It is no token, but a byte of the record's other fields."""


def split_flags(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and whether each is scored."""
    return tokens & (FIELD_BYTE - 1), tokens < PROMPT_FLAG
