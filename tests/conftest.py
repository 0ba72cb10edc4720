import gc
import logging
import os
import signal
from pathlib import Path

# Before JAX loads. Tests run on the CPU unless the environment asks for something else.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
if os.environ["JAX_PLATFORMS"] == "cpu":  # Most of the tests' time is XLA's, optimizing programs that run once.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores, and a kernel's idle threads spin.
        os.environ.setdefault("BITNET_JAX_THREADS", "1")
else:  # A GPU rounds float32 operands unless told not to, and several workers share its memory.
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest

from tests.support import sample_text, tiny_overrides


def pytest_configure(config):
    gc.set_threshold(100_000)  # Tracing makes millions of objects, and JAX's caches keep many of them.
    # A shell's background jobs ignore Ctrl-C, and the processes that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "tpu: needs the TPU compiler, in the Python that BITNET_JAX_TPU_PYTHON names")


def pytest_collection_modifyitems(items):
    if os.environ["JAX_PLATFORMS"] != "cpu":
        for item in items:
            if not item.get_closest_marker("gpu") or "native" in item.name or "avx" in item.name:
                item.add_marker(pytest.mark.skip(reason="needs the CPU back end, its kernels or four devices"))


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """One cache of tokens, verdicts and compiled programs for all the tests and workers, in a run or outside one."""
    from bitnet_jax.system import compile_cache

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    folder = Path(os.environ.get("BITNET_JAX_TEST_CACHE") or folder)  # For several calls of pytest to share.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITNET_JAX_CACHE", str(folder))
        patch.setattr(compile_cache, "MIN_COMPILE_SECONDS", 0)
        with compile_cache.caching_compiles():
            yield folder


@pytest.fixture(autouse=True)
def no_kernel_falls_back(request, monkeypatch):
    """Or a test of a kernel would compare the reference with itself."""
    if not request.node.get_closest_marker("edits"):
        monkeypatch.setattr(
            logging.getLogger("bitnet_jax.backends.checking"), "warning", lambda text, *x: pytest.fail(text % x)
        )


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Drawing a report takes longer than a tiny run."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("bitnet_jax.reporting.page.inline_svg", lambda chart: "")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(sample_text(seed=0), encoding="utf-8")
    return path


@pytest.fixture
def held_out(tmp_path):
    path = tmp_path / "held_out.txt"
    path.write_text(sample_text(seed=1, lines=20), encoding="utf-8")
    return path


@pytest.fixture
def tiny(text_file, tmp_path):
    """Makes the config of a run that takes a moment, in this test's folder."""
    import bitnet_jax

    def make(*overrides, name="run"):
        return bitnet_jax.load_config("quickstart", [*tiny_overrides(text_file, tmp_path / name), *overrides])

    return make


@pytest.fixture(scope="session")
def finished_run(text_file, tmp_path_factory):
    """The result of the unchanged tiny run. Copy its folder before changing it."""
    import bitnet_jax

    folder = tmp_path_factory.mktemp("finished") / "run"
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", tiny_overrides(text_file, folder)))


@pytest.fixture
def own_compile_cache():
    """Turns the shared cache off, for a test of how a run keeps compiled programs."""
    import jax

    from bitnet_jax.system import compile_cache

    shared = jax.config.jax_compilation_cache_dir
    compile_cache._configure(None, 1)
    yield
    compile_cache._configure(shared, 0)
