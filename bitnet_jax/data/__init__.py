"""Text files -> documents -> tokens (a TensorStore cache) -> batches (Grain). Importing it loads no JAX."""
