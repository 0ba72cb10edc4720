import ctypes

import pytest

from bitnet_jax.kernels import available_variants, library


@pytest.fixture(autouse=True)
def on_two_threads():
    """Other tests give the kernels one thread for each worker."""

    def use(threads):
        for variant in available_variants():
            library.load(variant).bitnet_set_threads(ctypes.c_long(threads))

    yield use(max(library.thread_count(), 2))
    use(library.thread_count())
