"""Programs for hardware that the tests don't have: compiled for a TPU and an H100, and lowered for CUDA."""

import dataclasses
import json
import os
import subprocess

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from bitnet_jax import load_config
from bitnet_jax.model import Compute
from bitnet_jax.training.plan import TrainingPlan
from tests.support import ROOT


@pytest.mark.parametrize("changes", [[], ["model.window=1024"]], ids=str)
def test_the_2b4t_step_lowers_for_cuda_with_cudnn(monkeypatch, changes):
    # Both ask a real GPU, and neither shapes the program.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    plan = TrainingPlan.planned(load_config("bitnet_2b4t", changes), jax.devices())
    plan = dataclasses.replace(plan, compute=Compute("bfloat16", "int8", attention="cudnn"))
    text = plan.traced_step.lower(lowering_platforms=("cuda",)).as_text()
    assert "xi8>) -> tensor<65536x6912xi32>" in text
    assert "CustomSPMDPartitioning" in text or "cudnn$fmha" in text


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
@pytest.mark.parametrize(
    "arguments",
    [
        "bitnet_135m train.batch_size=16 train.accumulate=1",
        "quickstart model.window=64 train.deterministic=false",
        "streaming_demo",
    ],
)
def test_the_step_compiles_for_an_h100_with_cudnn(arguments):
    command = [os.environ["BITNET_JAX_CUDA_PYTHON"], "-m", "tests.accelerators.compile_for_h100", *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    print(report)
    assert (report["precision"], report["matmul"], report["attention"]) == ("bfloat16", "int8", "cudnn")
    assert arguments == "streaming_demo" or {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"} <= {*report["calls"]}
