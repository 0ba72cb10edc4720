"""The native CPU kernels: their C++ sources, and choosing and loading a build. `native.py` calls them."""
