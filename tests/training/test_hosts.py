"""Joining hosts, with JAX's detection mocked, and two processes on loopback that end at different times."""

import importlib.util
import os
import signal
import subprocess
import sys

import jax
import pytest

from bitnet_jax import InputError
from bitnet_jax.config import DistributedConfig
from bitnet_jax.training.hosts import join_hosts
from tests.support import ROOT, finish, free_port, tiny_overrides

SLURM = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
OPEN_MPI_4 = OPEN_MPI_5 | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"}


@pytest.fixture
def join(monkeypatch):
    def join(environment, has_mpi4py=True):
        options = {}
        monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: options.update(given))
        monkeypatch.setattr(importlib.util, "find_spec", lambda _: has_mpi4py or None)
        monkeypatch.setattr(os, "environ", environment)
        join_hosts(DistributedConfig())
        monkeypatch.undo()
        return options

    return join


@pytest.mark.parametrize(
    ("environment", "devices", "says_so"),
    [
        (SLURM, [], False),
        (OPEN_MPI_4, [], False),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "4"}, None, True),
        (SLURM | OPEN_MPI_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, None, True),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "0,1"}, None, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, None, False),
    ],
)
def test_a_task_that_has_a_node_to_itself_takes_all_its_gpus(join, caplog, environment, devices, says_so):
    caplog.set_level("INFO", "bitnet_jax")
    assert join(environment).get("local_device_ids") == devices
    assert ("at most one GPU" in caplog.text) == says_so


def test_open_mpi_5_is_joined_through_mpi4py(join):
    assert join(OPEN_MPI_4, has_mpi4py=False)["cluster_detection_method"] is None
    assert join(OPEN_MPI_5)["cluster_detection_method"] == "mpi4py"
    with pytest.raises(InputError, match="pip install mpi4py"):
        join(OPEN_MPI_5, has_mpi4py=False)


# The command, with another exit barrier, and a statement that the first host runs before a function of the run.
HOST = """
import functools, signal, sys, time, jax
from bitnet_jax import InputError, cli
from bitnet_jax.training import exports, run
place, statement, barrier = sys.argv[1:4]
jax.distributed.initialize = functools.partial(jax.distributed.initialize, shutdown_timeout_seconds=int(barrier))
module, name = globals()[place.split(".")[0]], place.split(".")[1]
def patched(*arguments, original=getattr(module, name)):
    if jax.process_index() == 0:
        exec(statement)
    return original(*arguments)
setattr(module, name, patched)
cli.WAIT_FOR_HOSTS_SECONDS = 3
cli.main(["train", "--config", "quickstart", *sys.argv[4:]])
"""


@pytest.fixture
def launch_hosts(text_file, tmp_path):
    def launch(place, statement, barrier_seconds):
        shared = [f"distributed.coordinator=127.0.0.1:{free_port()}", "distributed.processes=2", "mesh.data=2"]
        overrides = [*tiny_overrides(text_file, tmp_path / "run"), "train.steps=2", "run.export=hf", *shared]
        command = [sys.executable, "-c", HOST, place, statement, str(barrier_seconds), *overrides]
        options = {"cwd": ROOT, "env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, "stderr": subprocess.PIPE}
        pair = [subprocess.Popen([*command, f"distributed.process_id={i}"], text=True, **options) for i in range(2)]
        started.extend(pair)
        return pair

    started = []
    yield launch
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.release
def test_an_export_may_outlast_the_exit_barrier_and_its_failure_reaches_every_host(launch_hosts, tmp_path):
    for process in launch_hosts("exports._export", "time.sleep(8); raise InputError('No room.')", 4):
        assert "No room." in finish(process, 2)
    for process in launch_hosts("exports._export", "time.sleep(8)", 4):
        finish(process)
    assert (tmp_path / "run/exports/hf/model.safetensors").exists() and (tmp_path / "run/report.html").exists()


@pytest.mark.slow
def test_a_host_that_has_joined_still_stops_for_a_sigterm_in_start_up(launch_hosts, tmp_path):
    first, _ = launch_hosts("run.make_mesh", f"signal.raise_signal({signal.SIGTERM:d})", 1000)
    assert "Traceback" not in finish(first, 143)
    assert not (tmp_path / "run").exists()
