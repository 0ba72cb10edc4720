"""The operations on the native CPU kernels."""
