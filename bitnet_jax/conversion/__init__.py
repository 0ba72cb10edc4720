"""Making a float model ternary from a little text, a block at a time."""
