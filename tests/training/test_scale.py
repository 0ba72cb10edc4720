import re
import shutil

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.system import devices as inspection
from bitnet_jax.training.hosts import launched_on_many_hosts
from bitnet_jax.training.monitoring.statistics import quantized
from tests.support import (
    finish,
    free_port,
    has_rows,
    launch,
    read_rows,
    read_summary,
    tiny_overrides,
    untimed_rows,
    wait_until,
)
from tests.training.test_step import plan_of

MESHES = [["mesh.data=4"], ["mesh.fsdp=4"], ["mesh.tensor=4"], ["mesh.fsdp=2", "mesh.tensor=2", "train.accumulate=2"]]


def losses(run_dir):
    return [row.get("loss", row.get("val_loss")) for row in read_rows(run_dir)]


@pytest.mark.core
@pytest.mark.parametrize("mesh", MESHES, ids=" ".join)
@pytest.mark.slow
def test_each_mesh_follows_the_one_device_curve(finished_run, tiny, mesh):
    result = bitnet_jax.train(tiny(*mesh))
    assert len(result.devices) == 4
    np.testing.assert_allclose(losses(result.run_dir), losses(finished_run.run_dir), rtol=1e-3)


@pytest.mark.parametrize("mesh", MESHES[1:3], ids=" ".join)
@pytest.mark.release
def test_without_rounding_cascades_the_curves_agree_tightly(tiny, mesh):
    one, four = (bitnet_jax.train(tiny("model.weights=float", *m, name=str(len(m)))) for m in ([], mesh))
    np.testing.assert_allclose(losses(four.run_dir), losses(one.run_dir), rtol=2e-6)


def test_state_is_sharded_and_scales_are_those_of_whole_matrices(tiny):
    plan = plan_of(tiny("mesh.fsdp=2", "mesh.tensor=2"))
    state = plan.new_state()
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 3]
    assert len(matrices) == 3 * 7 and all(leaf.addressable_data(0).size * 4 == leaf.size for leaf in matrices)
    scale = quantized(plan.model, state.params)["up"].scale
    whole = np.abs(np.asarray(state.params["blocks"]["up"]["kernel"])).mean((1, 2))
    np.testing.assert_allclose(scale.ravel(), whole, rtol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize("matmul", ["int8", "fake"])
@pytest.mark.slow
def test_fsdp_gathers_codes_not_floats(tiny, matmul):
    compiled = plan_of(tiny("mesh.fsdp=4", "model.ffn=96", f"model.matmul={matmul}"), 70).compile_step()
    shapes = {(32, 32), (32, 16), (32, 96), (96, 32)}
    gathered = [(dtype, shape[-2:]) for dtype, shape in inspection.all_gathers(compiled) if shape[-2:] in shapes]
    assert set(gathered) == {("s8", shape) for shape in shapes}


def test_hosts_are_detected_from_the_launcher():
    assert launched_on_many_hosts({"SLURM_STEP_NUM_TASKS": "2"})
    assert launched_on_many_hosts({"TPU_WORKER_HOSTNAMES": "a,b"})
    assert not launched_on_many_hosts({"SLURM_NTASKS": "8", "TPU_WORKER_HOSTNAMES": "localhost"})


def launch_pair(overrides):
    shared = [f"distributed.coordinator=127.0.0.1:{free_port()}", "distributed.processes=2", "mesh.fsdp=2"]
    return [launch([*overrides, *shared, f"distributed.process_id={index}"]) for index in range(2)]


@pytest.mark.slow
def test_two_processes_train_resume_and_hand_over_to_one(tiny, text_file, tmp_path):
    length = "train.steps=300", "checkpoint.every_steps=50", "eval.every=50"
    whole, broken = ([*tiny_overrides(text_file, tmp_path / name), *length] for name in ("whole", "broken"))
    logs = [finish(process) for process in launch_pair(whole)]
    assert "Devices: 2 x cpu" in logs[0] and not re.search(r"step +\d+/300", logs[1])
    alone = bitnet_jax.train(tiny(*length, name="alone"))
    np.testing.assert_allclose(losses(tmp_path / "whole")[:6], losses(alone.run_dir)[:6], rtol=1e-3)

    first, second = launch_pair(broken)
    wait_until(lambda: has_rows(tmp_path / "broken", 60), first, second)
    second.kill()
    first.communicate(timeout=300)
    assert first.returncode != 0
    logs = [finish(process) for process in launch_pair(broken)]
    assert "Resuming at step" in logs[0]
    assert read_summary(tmp_path / "broken") == read_summary(tmp_path / "whole")
    assert untimed_rows(tmp_path / "broken") == untimed_rows(tmp_path / "whole")

    shutil.rmtree(tmp_path / "broken/checkpoints/300")
    handed_over = bitnet_jax.train(tiny(*length, name="broken"))
    assert handed_over.val_loss == pytest.approx(read_summary(tmp_path / "whole")["val_loss"], rel=0.02)
    np.testing.assert_allclose(losses(tmp_path / "broken")[-26], losses(tmp_path / "whole")[-26], rtol=1e-3)


@pytest.mark.release
def test_a_signal_to_one_process_stops_both(text_file, tmp_path):
    pair = launch_pair([*tiny_overrides(text_file, tmp_path / "run"), "train.steps=1000000", "eval.every=0"])
    wait_until(lambda: has_rows(tmp_path / "run", 5), *pair)
    pair[1].terminate()
    for process in pair:
        finish(process, 143)
    summary = read_summary(tmp_path / "run")
    assert summary["status"] == "interrupted" and summary["checkpoint_step"] == summary["step"]
