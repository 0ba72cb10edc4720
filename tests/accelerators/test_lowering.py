"""Programs for hardware that the tests don't have: compiled for a TPU, and lowered for CUDA."""

import dataclasses
import json
import os
import subprocess

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from bitnet_jax import load_config
from bitnet_jax.model import Compute
from bitnet_jax.training.program import Program
from tests.support import ROOT


@pytest.mark.parametrize("changes", [[], ["model.window=1024"]], ids=str)
def test_the_2b4t_step_lowers_for_cuda_with_cudnn(monkeypatch, changes):
    # Both ask a real GPU, and neither shapes the program.
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    program = Program.planned(load_config("bitnet_2b4t", changes), jax.devices())
    program = dataclasses.replace(program, compute=Compute("bfloat16", "int8", attention="cudnn"))
    text = program.traced_step.lower(lowering_platforms=("cuda",)).as_text()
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
