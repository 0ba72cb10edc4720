"""Native CPU kernels behind XLA's FFI. Each wrapper names its pure-JAX twin, which serves every other device."""

from bitnet_jax.kernels.library import available_variants, chosen_variant, thread_count

__all__ = ["available_variants", "chosen_variant", "thread_count"]
