import ctypes

import pytest

from bitnet_jax.backends.kernels import library
from bitnet_jax.backends.kernels.library import available_variants


@pytest.fixture(autouse=True)
def on_two_threads():
    """Other tests give the kernels one thread for each worker."""

    def use(threads):
        for build in builds:
            build.bitnet_set_threads(ctypes.c_long(threads))

    builds = [*map(library.load, available_variants())]
    yield use(max(library.thread_count(), 2))
    use(library.thread_count())
