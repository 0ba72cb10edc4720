"""Programs for hardware that the tests don't have: lowered for CUDA and for a TPU, and compiled for a TPU."""

import dataclasses
import json
import os
import re
import subprocess
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import bitnet_jax
from bitnet_jax import InputError, load_config
from bitnet_jax.backends import choosing, flash, segments
from bitnet_jax.backends.choosing import Compute
from bitnet_jax.config import ModelConfig
from bitnet_jax.inference import loading
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.training.lora_runner import compile_passes
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import planning
from experiments import compile_gpu
from tests.support import ROOT

H100 = Compute("bfloat16", "fused", attention="cudnn", unroll=True)


@pytest.fixture
def cudnn_calls(monkeypatch):
    """The options of each call of cuDNN's attention."""
    # Both ask a real GPU, and neither shapes the program.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    calls, real = [], cudnn._dot_product_attention_fwd_p_wrapper.bind
    monkeypatch.setattr(
        cudnn._dot_product_attention_fwd_p_wrapper,
        "bind",
        lambda *x, **options: calls.append(options) or real(*x, **options),
    )
    return calls


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("window", [None, 1024])
def test_the_2b4t_step_lowers_for_cuda_and_cudnn_gets_the_window(cudnn_calls, window):
    plan = TrainingPlan.planned(load_config("bitnet_2b4t", [f"model.window={window or 'null'}"]), jax.devices())
    text = for_cuda(dataclasses.replace(plan, compute=Compute("bfloat16", "int8", attention="cudnn")).traced_step)
    assert "xi8>) -> tensor<65536x6912xi32>" in text
    assert "CustomSPMDPartitioning" in text or "cudnn$fmha" in text
    assert {(call["sliding_window_length"], call["mask_type"].name) for call in cudnn_calls} == {(window, "CAUSAL")}


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], ["model.window=128", "model.document_mask=true", "mesh.tensor=2"]], ids=str)
def test_the_2b4t_step_lowers_for_a_tpu_with_splash(overrides):
    plan = TrainingPlan.planned(load_config("bitnet_2b4t", overrides), jax.devices())
    traced = dataclasses.replace(plan, compute=Compute("bfloat16", "int8", attention="splash")).traced_step
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "xi8>) -> tensor<65536x6912xi32>" in text and "tpu_custom_call" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"), [("135m", []), ("135m", ["model.document_mask=true"]), ("wide", []), ("t4", [])], ids=str
)
def test_the_gpu_steps_lower_for_cuda(cudnn_calls, name, overrides):
    compute = dataclasses.replace(H100, precision="float16", attention="blockwise") if name == "t4" else H100
    plan = dataclasses.replace(compile_gpu.plan_step(name, jax.devices()[0], overrides), compute=compute)
    model, text = plan.config.model, for_cuda(plan.traced_step)
    joined = {model.width + 2 * model.kv_head_count * model.head_size, 2 * model.ffn}
    assert joined <= set(map(int, re.findall(r"dot_general.*-> tensor<\d+x(\d+)xf32>", text)))
    assert bool(cudnn_calls) == (name != "t4")


@pytest.mark.slow
def test_loras_passes_lower_for_cuda(cudnn_calls, monkeypatch):
    plan, texts = dataclasses.replace(compile_gpu.plan_step("lora", jax.devices()[0], []), compute=H100), []
    real = jax.stages.Traced.lower

    def lower(traced, **_):
        if traced.fun_name == "<lambda>":  # A check's probe.
            return real(traced)
        texts.append(real(traced, lowering_platforms=("cuda",)).as_text())
        compiled = SimpleNamespace(
            memory_analysis=lambda: SimpleNamespace(temp_size_in_bytes=0),
            output_shardings=jax.tree.map(lambda _: plan.placement.sharding(), traced.out_info),
        )
        return SimpleNamespace(compile=lambda: compiled)

    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    compile_passes(plan)
    assert len(texts) == 4 and cudnn_calls


def test_a_decoding_step_unpacks_no_matrix_and_returns_only_ids_and_caches():
    config = dataclasses.replace(compile_gpu.DECODED, layers=2)
    traced = compile_gpu.trace_decoding(jax.devices()[0], Compute("bfloat16", "fused"), config)
    (tokens, logprobs), caches = traced.out_info
    assert (tokens.shape, tokens.dtype, logprobs, len(caches)) == ((16, 1), jnp.int32, None, 2)
    shapes = set(re.findall(r"tensor<(\d+x\d+)x\w+>", for_cuda(traced)))
    assert "128256x2560" in shapes and not shapes & {"2560x2560", "2560x640", "2560x6912", "6912x2560", "2560x13824"}


def tiny_plan(compute, *overrides):
    settings = ["model.layers=1", "model.width=32", "model.ffn=64", "model.context=24", "mesh.data=1", *overrides]
    return dataclasses.replace(
        TrainingPlan.planned(load_config("quickstart", settings), jax.devices()), compute=compute
    )


@pytest.mark.parametrize("overrides", [[], ["train.objective=dpo", "model.init_from=random:layers=1"]], ids=str)
def test_a_repeatable_step_has_no_scatter(overrides):
    compute = Compute("bfloat16", "fused", unroll=True)
    assert "stablehlo.scatter" in for_cuda(tiny_plan(compute, *overrides).traced_step)
    assert "scatter" not in str(tiny_plan(dataclasses.replace(compute, repeatable=True), *overrides).traced_step.jaxpr)


@pytest.mark.parametrize("seed", range(3))
def test_the_embeddings_gradient_by_sorting_is_the_scatters(seed):
    rng = np.random.default_rng(seed)
    tokens, d_rows = rng.zipf(1.5, (2, 101)) % 37 + seed, np.float32(rng.integers(-99, 99, (2, 101, 5)))
    np.add.at(expected := np.zeros((40, 5)), tokens, d_rows)
    gradient = jax.jit(jax.grad(lambda table: (segments.look_up(table, tokens) * d_rows).sum()))
    np.testing.assert_array_equal(gradient(jnp.zeros((40, 5))), expected)
    sums, pull_back = jax.vjp(jax.jit(lambda x: segments.segment_sum(x, tokens.ravel(), 40)), d_rows[..., 0].ravel())
    np.testing.assert_array_equal(sums, expected[:, 0])
    np.testing.assert_array_equal(pull_back(np.arange(40, dtype=np.float32))[0], tokens.ravel())


def test_float32_is_not_rounded_on_an_accelerator():
    products = re.findall(r"dot_general.*", for_cuda(tiny_plan(Compute("float32", "fused")).traced_step))
    assert products and all("HIGHEST" in line for line in products)


def test_every_program_of_a_repeatable_run_is_compiled_so(tiny, monkeypatch):
    """The CPU's compiler takes the GPU's options, and ignores them."""
    seen, real, choose = {}, compiler.compile_or_get_cached, planning.choose_for_run

    def record(backend, module, *rest, **more):
        [options] = (each for each in rest if hasattr(each, "env_option_overrides"))
        name = module.operation.attributes["sym_name"].value.removeprefix("jit_")
        seen[name] = dict(options.env_option_overrides).get("xla_gpu_deterministic_ops")
        return real(backend, module, *rest, **more)

    monkeypatch.setattr(compiler, "compile_or_get_cached", record)
    monkeypatch.setattr(planning, "choose_for_run", lambda *each: dataclasses.replace(choose(*each), repeatable=True))
    monkeypatch.setattr(loading, "choose_for_inference", lambda _, __, repeatable: Compute(repeatable=repeatable))
    bitnet_jax.train(tiny("train.steps=2", "run.sample_tokens=2", "train.statistics_every=1"))
    assert all(seen[name] for name in ("train_step", "_token_nll", "measure", "write"))


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5}], ids=str)
def test_an_accelerators_sampler_has_no_branch_no_open_loop_and_no_sort(options):
    text = str(jax.make_jaxpr(Sampler.choose)(Sampler.of(**options).specialized(), jnp.ones((2, 300)), jnp.ones(2)))
    assert not re.search(r"\b(cond|while|sort)\[", text) and text.count("scan[") == 2 * ("top_k" in options)


@pytest.mark.parametrize(
    ("kind", "matmul"),
    [("TPU v4", "fake"), ("TPU v5 lite", "int8"), ("TPU v5", "int8"), ("TPU v6 lite", "int8"), ("TPU7x", "fake")],
)
def test_only_the_tpus_that_multiply_int8_get_it(kind, matmul):
    setting = choosing.Setting([SimpleNamespace(platform="tpu", device_kind=kind)])
    assert choosing.choose_compute(ModelConfig(attention="dense"), "auto", setting).matmul == matmul


@pytest.mark.parametrize(
    ("back_end", "platform", "error", "cause"),
    [
        ("splash", "tpu", RuntimeError("Unsupported version\nof the Mosaic module"), "Unsupported version"),
        ("cudnn", "gpu", NotImplementedError(), "NotImplementedError"),
    ],
)
def test_a_back_end_that_fails_to_compile_is_passed_over(monkeypatch, caplog, back_end, platform, error, cause):
    tried = []

    def failing(q, *_, **options):
        tried.append((q.shape, options))
        raise error

    monkeypatch.setattr(flash, f"{back_end}_attention", failing)
    monkeypatch.setattr(choosing, "_local_device", lambda _: jax.devices()[0])
    device = SimpleNamespace(platform=platform, device_kind="TPU v5 lite", compute_capability="8.0")
    model, setting = ModelConfig(context=1024, window=300), choosing.Setting([device], rows=3)
    with caplog.at_level("INFO"):
        assert choosing.choose_compute(model, "auto", setting).attention == "blockwise"
    assert f"Not using model.attention={back_end}. It fails to compile: {cause}\n" in caplog.text
    assert tried == [((3, 1024, 4, 64), {"window": 300, "documents": False})]
    with pytest.raises(InputError, match=cause):
        choosing.choose_compute(dataclasses.replace(model, attention=back_end), "auto", setting)


def compile_for_tpu(topology, *arguments):
    """BITNET_JAX_TPU_PYTHON is a Python with libtpu, which must stay out of the other tests' environment."""
    command = [os.environ["BITNET_JAX_TPU_PYTHON"], "-m", "bitnet_jax", "doctor", "--topology", topology, "--json"]
    environment = os.environ | {"TPU_SKIP_MDS_QUERY": "true", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([*command, "--config", *arguments], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    print(report)
    assert (report["fits"], report["matmul"], report["attention"]) == (True, "int8", "splash")
    return report


@pytest.mark.tpu
def test_the_2b4t_step_compiles_for_a_v5e_slice_and_gathers_codes():
    report = compile_for_tpu("v5e:4x4", "bitnet_2b4t")
    projections = {(2560, 2560), (2560, 640), (2560, 6912), (6912, 2560)}
    gathered = {(gather["dtype"], tuple(gather["shape"][-2:])) for gather in report["all_gathers"]}
    assert {pair for pair in gathered if pair[1] in projections} == {("s8", shape) for shape in projections}


@pytest.mark.tpu
def test_splash_compiles_with_a_window_documents_and_tensor_parallelism():
    changes = "model.window=128 model.document_mask=true model.context=1024 mesh.tensor=2 optimizer.name=adamw"
    assert compile_for_tpu("v5e:2x2", "quickstart", *changes.split())["mesh"]["tensor"] == 2


@pytest.mark.slow
@pytest.mark.skipif("BITNET_JAX_CUDA_PYTHON" not in os.environ, reason="needs NVIDIA's compilers; see development.md")
@pytest.mark.parametrize("arguments", ["135m", "135m model.window=64 model.layers=2 train.deterministic=false", "lora"])
def test_the_step_compiles_for_an_h100_with_cudnn(arguments):
    command = [os.environ["BITNET_JAX_CUDA_PYTHON"], "-m", "experiments.compile_gpu", *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "precision bfloat16, matmul fused, backward float, attention cudnn" in done.stdout
    assert arguments == "lora" or "cudnn_calls 0" not in done.stdout
