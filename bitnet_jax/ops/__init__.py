"""The operations that a model is computed with. `reference.py` defines them, and `cpu/` and `gpu/` make them fast."""
