import ctypes
import types

import jax
import pytest

from bitnet_jax import InputError
from bitnet_jax.backends import checking, choosing, native, vetting
from bitnet_jax.backends.choosing import Setting, choose_compute, choose_for_inference
from bitnet_jax.backends.kernels import library
from bitnet_jax.backends.kernels.library import available_variants
from bitnet_jax.config import ModelConfig
from tests.support import kernel_variants


@pytest.fixture(autouse=True)
def forget_verdicts(monkeypatch):
    for module, name in ((library, "refusal"), (vetting, "_disagreement"), (vetting, "warn_once")):
        monkeypatch.setattr(module, name, vetting.cache(getattr(module, name).__wrapped__))


def chosen():
    return choose_compute(ModelConfig(), "auto", Setting(jax.devices()[:1])).kernels


@pytest.mark.parametrize("variant", kernel_variants())
def test_every_variant_passes(variant, monkeypatch):
    monkeypatch.setenv("BITNET_JAX_KERNELS", variant)
    assert vetting.vetted_variant(is_for_training=True) == variant


def test_a_variant_that_computes_something_else_gives_way(monkeypatch, caplog):
    best, right = available_variants()[0], native.orthogonalize
    monkeypatch.setattr(native, "orthogonalize", lambda own, *x, **y: right(own, *x, **y) * (1.1 if own == best else 1))
    assert chosen() != best and f"kernels {best}. Their results differ from the portable build's" in caplog.text
    monkeypatch.setenv("BITNET_JAX_KERNELS", best)
    with pytest.raises(InputError, match="differ"):
        chosen()


@pytest.mark.parametrize("kernel", ["packed_projection", "dense_matmul", "cached_attention"])
def test_inference_leaves_a_wrong_variant_too(monkeypatch, caplog, kernel):
    best = available_variants()[0]

    def call(variant, name, *arguments, **options):
        results = library.call(variant, name, *arguments, **options)
        return [-each for each in results] if (variant, name) == (best, kernel) else results

    monkeypatch.setattr(native, "call", call)
    assert choose_for_inference("auto", jax.devices()[0]).kernels == available_variants()[1]
    assert f"kernels {best}. Their results differ from the portable build's" in caplog.text


@pytest.mark.core
def test_xla_takes_over_if_jax_refuses_the_kernels_version(monkeypatch, caplog):
    def pointer_at(address):
        return ctypes.c_size_t.from_address(address).value

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def from_another_time(frame):  # The offsets are those of csrc/ffi.h.
        ctypes.c_int.from_address(pointer_at(pointer_at(frame + 8) + 24) + 24).value = 99

    monkeypatch.setattr(library, "load", lambda _: types.SimpleNamespace(bitnet_other=from_another_time))
    monkeypatch.setattr(library, "KERNELS", ["other"])
    monkeypatch.setattr(library, "targets", library.targets.__wrapped__)
    assert chosen() is None and choose_for_inference("auto", jax.devices()[0]).kernels is None
    assert f"JAX {jax.__version__} refuses them" in caplog.text


def test_a_verdict_is_kept_on_disk_until_the_program_the_probe_or_the_file_changes(tmp_path, monkeypatch):
    def gap(factor, seed=0):
        return checking.difference(lambda x: x * factor, lambda x: x, checking.draw(2, 3, seed=seed))

    measured, measure = [], checking._measure
    monkeypatch.setenv("BITNET_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(checking, "_measure", lambda *arguments: (measured.append(1), measure(*arguments))[1])
    assert gap(2) == gap(2) == pytest.approx(1) and len(measured) == 1
    [file] = tmp_path.glob("verdicts-*/*")
    file.write_text(file.read_text().replace("1.0", "0.0"))
    assert [gap(2), gap(3), gap(2, seed=1)] == pytest.approx([1, 2, 1]) and len(measured) == 4


@pytest.mark.slow
def test_a_resumed_run_keeps_its_build_of_the_kernels():
    saved = choosing.Compute(matmul="native", kernels=available_variants()[-2:][0])
    assert choosing.choose_compute(ModelConfig(), "auto", Setting(jax.devices()[:1]), saved).kernels == saved.kernels
