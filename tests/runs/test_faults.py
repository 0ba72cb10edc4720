import errno
import fcntl
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import bitnet_jax
from bitnet_jax import BitnetError, InputError, StorageError
from bitnet_jax.runs import lock
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.storage import Location
from tests.support import ROOT, finish, launch, read_summary, tiny_overrides, untimed_rows


def cut(file):
    file.write_bytes(file.read_bytes()[:-10])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.core
@pytest.mark.parametrize("damage", [cut, os.unlink, flip_a_bit])
@pytest.mark.parametrize("part", ["weights/**/*", "trainer/**/*", "manifest.json"])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside(finished_run, tiny, tmp_path, capsys, damage, part):
    folder = shutil.copytree(finished_run.run_dir, tmp_path / "run")
    damage(max(filter(os.path.isfile, (folder / "checkpoints/12").glob(part)), key=os.path.getsize))
    assert bitnet_jax.train(tiny()).weights_sha256 == finished_run.weights_sha256
    errors = capsys.readouterr().err
    assert "Checkpoint 12 is damaged" in errors and "Resuming at step 8" in errors
    assert (folder / "checkpoints/12.damaged").is_dir()
    assert untimed_rows(folder) == untimed_rows(finished_run.run_dir)


def test_load_never_returns_damaged_weights(finished_run, tmp_path):
    folder = shutil.copytree(finished_run.run_dir, tmp_path / "run")
    flip_a_bit(max(filter(os.path.isfile, (folder / "checkpoints/12/weights").rglob("*")), key=os.path.getsize))
    with pytest.raises(InputError, match="damaged"):
        bitnet_jax.load(folder)
    assert (bitnet_jax.load(folder, "last").logits([1]) == bitnet_jax.load(folder, 8).logits([1])).all()


def test_a_torn_row_is_dropped(finished_run, tiny, tmp_path):
    folder = shutil.copytree(finished_run.run_dir, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/12")
    cut(folder / "metrics.jsonl")
    bitnet_jax.train(tiny())
    assert untimed_rows(folder) == untimed_rows(finished_run.run_dir)


def test_a_failed_background_save_costs_no_earlier_checkpoint(finished_run, tiny, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def forbid_large_files(row):
        if row["step"] == 6:
            while CheckpointFolder(Location.of(tmp_path / "run/checkpoints")).steps() != [4]:
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))

    try:
        with pytest.raises(StorageError, match="Earlier checkpoints are intact"):
            bitnet_jax.train(tiny(), forbid_large_files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "run/checkpoints") == ["4"]
    assert bitnet_jax.train(tiny()).weights_sha256 == finished_run.weights_sha256


FAILING_SAVES = """
import gc, logging, resource, sys
import jax.numpy as jnp, pytest
from bitnet_jax import StorageError, cli
from bitnet_jax.runs import checkpoints as c

def run(_):
    arrays = {f"w{index}": jnp.ones(size) for index, size in enumerate([100, 1200, 9000, 20000] * 5)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    for step in range(20):
        writer = c.CheckpointWriter(c.CheckpointFolder(c.Location.of(sys.argv[1])), c.CheckpointConfig(), None, int)
        with pytest.raises(StorageError):
            writer.save({"step": step}, weights=arrays, trainer=arrays)
            writer.wait()
        writer.close()
    gc.collect()
    logging.getLogger("asyncio").error("Another library's error")
    return 0

cli.run, c._CLEAN_UP_PAUSES = run, ()
cli.main()
"""


@pytest.mark.slow
def test_a_failed_save_prints_nothing_for_its_other_writes(tmp_path):
    """Which writes are left over is a race, so many saves fail."""
    done = subprocess.run([sys.executable, "-c", FAILING_SAVES, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.removeprefix("ERROR:asyncio:")) == (0, "Another library's error\n"), (
        done.stderr
    )


@pytest.mark.slow
def test_a_full_disk_is_reported_and_the_run_goes_on_elsewhere(finished_run, tiny, text_file, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a private mount namespace, for a small disk")
    (tmp_path / "disk").mkdir()
    one_checkpoint = sum(file.stat().st_size for file in (finished_run.run_dir / "checkpoints/12").rglob("*"))
    script = (
        'mount -t tmpfs -o size=$1 tmpfs "$2/disk"; to=$2; shift 2; "$@"; s=$?; cp -r "$to/disk/run" "$to"; exit $s'
    )
    train = [sys.executable, "-m", "experiments.run", "--config", "quickstart"]
    command = ["unshare", "-rm", "sh", "-c", script, "sh", str(one_checkpoint * 3 // 2), str(tmp_path), *train]
    failed = subprocess.run(
        [*command, *tiny_overrides(text_file, tmp_path / "disk/run")], cwd=ROOT, capture_output=True, text=True
    )
    assert failed.returncode == 1 and "the disk is full" in failed.stderr and "Traceback" not in failed.stderr
    assert os.listdir(tmp_path / "run/checkpoints") == ["4"]
    assert bitnet_jax.train(tiny()).weights_sha256 == finished_run.weights_sha256
    assert untimed_rows(tmp_path / "run") == untimed_rows(finished_run.run_dir)


@pytest.mark.release
@pytest.mark.parametrize(
    "too_large", [["model.width=65536", "model.layers=64"], ["model.ffn=4194304", "train.batch_size=512"]]
)
def test_out_of_memory_exits_3_with_advice(text_file, tmp_path, too_large):
    errors = finish(launch([*tiny_overrides(text_file, tmp_path / "run"), "model.layers=1", *too_large]), 3)
    assert "train.accumulate" in errors and "model.remat" in errors and "Traceback" not in errors


def foreign_lease(folder, age, **changes):
    folder.mkdir(exist_ok=True)
    lease = {"format_version": 1, "token": "t", "host": "colab", "machine": "m", "pid": 1, "renewed": time.time() - age}
    (folder / "lease.json").write_text(json.dumps(lease | changes))


def test_a_live_lease_blocks_until_it_is_taken_over(tiny, tmp_path, capsys):
    foreign_lease(tmp_path / "run", age=1)
    with pytest.raises(InputError, match=r"on colab.*run\.take_over=true"):
        bitnet_jax.train(tiny("run.lock=lease"))
    assert bitnet_jax.train(tiny("run.lock=lease", "run.take_over=true")).status == "completed"
    assert "Taking the run over" in capsys.readouterr().err
    assert not (tmp_path / "run/lease.json").exists()


def test_an_expired_or_dead_lease_never_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SETTLE_SECONDS", 0)
    dead = subprocess.Popen(["true"])
    dead.wait()
    for lease in ({"age": lock.EXPIRY_SECONDS + 1}, {"age": 0, "machine": lock._machine(), "pid": dead.pid}):
        foreign_lease(tmp_path, **lease)
        with lock.lock_run(Location.of(tmp_path), force_lease=True):
            assert json.loads((tmp_path / "lease.json").read_text())["pid"] == os.getpid()


def test_a_run_that_lost_its_lease_writes_no_checkpoint(tiny, tmp_path):
    with pytest.raises(BitnetError, match="taken over by process 1 on colab"):
        bitnet_jax.train(tiny("run.lock=lease"), lambda row: foreign_lease(tmp_path / "run", age=0))
    assert not (tmp_path / "run/checkpoints").exists() and (tmp_path / "run/lease.json").exists()


@pytest.mark.parametrize("has_links", [True, False])
def test_two_machines_that_share_a_folder_never_both_hold_it(tmp_path, monkeypatch, has_links):
    """As on Google Drive, where the kernel's lock succeeds and means nothing to another machine."""

    def no_links(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def claim(_):
        together.wait()
        try:
            held.enter_context(lock.lock_run(Location.of(tmp_path)))
        except InputError as error:
            return "The run is locked" in str(error) and "refused"
        return "holds"

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock, "_boot", threading.get_ident)
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    together = threading.Barrier(4)
    with ExitStack() as held, ThreadPoolExecutor(4) as machines:
        assert sorted(machines.map(claim, range(4))) == ["holds", "refused", "refused", "refused"]
    assert not os.listdir(tmp_path)


def test_a_local_start_never_waits_even_after_kill_9(tmp_path, monkeypatch):
    hold = f"with lock.lock_run(lock.Location({str(tmp_path)!r})): print(flush=True); input()"
    command = [sys.executable, "-c", f"from bitnet_jax.runs import lock\n{hold}"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for force_lease in (False, True):
            with (
                pytest.raises(InputError, match="locked"),
                lock.lock_run(Location.of(tmp_path), force_lease=force_lease),
            ):
                pass
        holder.kill()
    monkeypatch.setattr(lock, "SETTLE_SECONDS", 30)
    monkeypatch.setattr(lock, "_machine", lambda: "a new container")
    began = time.monotonic()
    for _ in ("after the kill", "after a clean end"):
        with lock.lock_run(Location.of(tmp_path)):
            assert json.loads((tmp_path / "lease.json").read_text())["pid"] == os.getpid()
    assert time.monotonic() - began < 30


def test_a_lease_from_before_a_reboot_never_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(time, "monotonic", lambda: 20.0)
    foreign_lease(tmp_path, age=40, host=socket.gethostname())
    with lock.lock_run(Location.of(tmp_path)):
        assert json.loads((tmp_path / "lease.json").read_text())["pid"] == os.getpid()


def test_a_newer_format_is_refused_not_misread(finished_run, tmp_path):
    folder = shutil.copytree(finished_run.run_dir, tmp_path / "run")
    assert read_summary(folder)["format_version"] >= 1
    (folder / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade bitnet_jax"):
        bitnet_jax.load(folder)
