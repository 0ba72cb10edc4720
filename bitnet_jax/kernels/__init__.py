"""The native CPU kernels: their C++ sources, and choosing and loading a build. `ops/cpu/` calls them."""

from bitnet_jax.kernels.library import available_variants, chosen_variant, thread_count

__all__ = ["available_variants", "chosen_variant", "thread_count"]
