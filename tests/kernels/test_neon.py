"""The kernels' own tests again, with every call sent to an Arm build under QEMU."""

import platform
import shutil
import struct
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from bitnet_jax.backends import kernels, native
from bitnet_jax.backends.choosing import Compute
from tests.inference import test_sampling as sampling
from tests.kernels import test_inference_kernels as inference
from tests.kernels import test_training_kernels as training
from tests.model import test_attention

pytestmark = pytest.mark.release

DTYPES = {"int8": 2, "int32": 4, "uint32": 8, "float16": 10, "float32": 11, "bfloat16": 16}
NEON = Compute(attention="native", kernels="neon")


def numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def encode(arrays):
    described = (numbers(DTYPES[a.dtype.name], a.ndim, *a.shape, a.nbytes) + a.tobytes() for a in arrays)
    return numbers(len(arrays)) + b"".join(described)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("the other tests run NEON natively here")
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    program, sources = tmp_path_factory.mktemp("neon") / "runner", Path(kernels.__file__).with_name("csrc")
    flags = ["-std=c++17", "-O3", "-fno-strict-aliasing", "-march=armv8.2-a+dotprod", "-static", "-pthread", "-w"]
    source = Path(__file__).with_name("neon_runner.cc")
    subprocess.run(["aarch64-linux-gnu-g++", *flags, f"-I{sources}", source, "-o", program], check=True)
    assert b"\tsdot\t" in subprocess.run(["aarch64-linux-gnu-objdump", "-d", program], capture_output=True).stdout
    return program


def test_the_neon_build_passes_the_kernels_tests(runner, monkeypatch):
    called = set()

    def emulated_call(variant, kernel, inputs, outputs, attributes=(), in_place=None):
        assert variant == "neon"
        shapes, pairs = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs], in_place or {}
        tail = numbers(len(pairs), *(index for pair in pairs.items() for index in pair), len(attributes))
        tail += b"".join(
            numbers(len(name)) + name.encode() + struct.pack("<d", attributes[name]) for name in attributes
        )

        def on_host(*arrays):
            called.add(kernel)
            results = [np.zeros(shape.shape, shape.dtype) for shape in shapes]
            request = encode([np.asarray(array) for array in arrays]) + encode(results) + tail
            reply = subprocess.run(
                ["qemu-aarch64", runner, kernel], input=request, capture_output=True, check=True
            ).stdout
            starts = np.cumsum([0, *(result.nbytes for result in results)])
            return [
                np.frombuffer(reply, r.dtype, r.size, at).reshape(r.shape)
                for r, at in zip(results, starts[:-1], strict=True)
            ]

        return jax.pure_callback(on_host, shapes, *inputs)

    monkeypatch.setattr(native, "call", emulated_call)
    for shape in inference.PACKED_SHAPES:
        inference.test_packed_sums_equal_the_twins("neon", *shape, inference.pack)
    inference.test_an_int8_head_keeps_sixteen_bits_of_its_input("neon", 7, 2560)
    sampling.test_a_large_vocabulary_gives_the_tokens_of_a_full_sort(
        lambda sampler, *arrays: native.choose_tokens("neon", *arrays, *sampler[:4])
    )
    for case in inference.GROUPED_CASES:
        inference.test_grouped_scales_and_a_fourth_code("neon", *case)
    inference.test_a_frozen_grouped_projections_gradient_matches_numpy("neon", True, 2e-2)
    training.test_any_grid_and_grouped_scales("neon", -128, 127, 7, True)
    inference.test_the_packed_kernel_gates_norms_and_scales("neon")
    for arithmetic in (("float32", False, 1e-5), ("float32", True, 1e-3)):
        inference.test_a_frozen_packed_projections_gradient_is_its_twins("neon", 9, 77, [70, 33], "silu", *arithmetic)
    for dtype, tokens in (("int8", 1), ("bfloat16", 7), ("float32", 53)):
        inference.test_dense_matmul("neon", dtype, tokens, 208)
    inference.test_activations_that_are_not_rounded_keep_their_bits("neon", 3, 16, 2e-4)
    for case in training.PRECISIONS:
        training.test_projection("neon", *training.SHAPES[1], *case)
    training.test_extreme_codes_give_exact_integer_sums("neon")
    training.test_a_nan_is_never_rounded_away("neon", "gradient")
    training.test_head("neon", "float32", 1e-5, 131, 70, 257)
    training.test_ternarize_and_the_gradient_norm("neon")
    training.test_adamw("neon")
    training.test_muon("neon", "normuon")
    training.test_orthogonalize("neon", "float32", 1e-5, (2, 37, 70))
    test_attention.test_a_back_end_matches_dense_attention("causal", NEON, "float32", 1e-5)
    test_attention.test_cached_attention_matches_dense_attention(NEON, "int8", 1.5e-2, 20, 89)
    assert len(called) == 15
