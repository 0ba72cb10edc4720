"""Real arms, in processes of their own. Other tests run beside them, so no check of an idle machine may trip."""

import json
import os
import signal
import subprocess
import sys

import pytest

from bitnet_jax import BitnetError, InputError
from bitnet_jax.config import presets
from experiments.probe import sensors, watching
from experiments.probe.__main__ import run
from experiments.probe.plan import Options, load_plan
from experiments.probe.protocol import run_protocol
from experiments.probe.verdict import summarize
from tests.streaming.adapted import BASE
from tests.support import sample_text, snapshot

QUICK = "batches=[1,2] warmup_steps=1 timed_steps=2 rest_seconds=0 max_busy=1 max_foreign_read_bytes=1e15"
TINY = "model.width=32 model.layers=1 model.ffn=32 model.context=16 tokenizer.kind=byte optimizer.name=adamw"


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "text.txt").write_text(sample_text(seed=0), encoding="utf-8")
    return [*QUICK.split(), f"dir={tmp_path}/probe", f"data.train={tmp_path}/text.txt"]


def probe(settings, *more, on_start=lambda name, process: None):
    plan, started = load_plan("quickstart", [*settings, *TINY.split(), *more]), []
    run_protocol(plan, lambda name, process: (started.append(name), on_start(name, process)))
    return summarize(plan.folder), [name.replace("-ordinary", "") for name in started]


@pytest.mark.slow
def test_another_objective_is_refused(settings):
    with pytest.raises(InputError, match=r"not train\.objective=dpo"):
        probe(settings, "train.objective=dpo", f"model.init_from={BASE}")


@pytest.mark.release
def test_a_void_is_kept_and_run_again(settings, tmp_path):
    killed = []

    def kill_once(name, process):
        assert (tmp_path / "probe/rule.sha256").exists()
        if name == "round0-ordinary-batch2" and not killed:
            killed.append(process.kill())

    verdict, order = probe(settings, on_start=kill_once)
    assert order == ["build", "round0-batch1", "round0-batch2", "round0-batch2", "round1-batch2", "round1-batch1"]
    assert verdict["valid"] and verdict["voids"] == {"round0-ordinary-batch2": ["it left no result (exit status -9)"]}
    assert (tmp_path / "probe/arms/round0-ordinary-batch2.void1/watch.json").exists()
    steps = json.loads((tmp_path / "probe/arms/round1-ordinary-batch2/result.json").read_text())["steps"]
    assert len({row for step in steps for row in step["row_sha256"]}) == 6 and steps[0]["start"] < steps[1]["start"]


@pytest.mark.release
def test_a_second_void_stops_the_sequence_for_good(settings, tmp_path):
    verdict, order = probe(settings, on_start=lambda name, process: process.kill())
    assert order == ["build", "round0-batch1", "round0-batch1"]
    assert not verdict["valid"] and "void twice" in verdict["problems"][0] and not verdict["recommendation"]
    assert probe(settings) == (verdict, [])
    before = snapshot(tmp_path / "probe")
    with pytest.raises(InputError, match="a rule can't change"):
        probe(settings, "timed_steps=3")
    assert snapshot(tmp_path / "probe") == before


@pytest.mark.release
def test_an_arm_that_runs_out_of_memory_is_a_result(settings, tmp_path):
    (tmp_path / "text.txt").write_text(sample_text(seed=0) * 2000, encoding="utf-8")
    dense = "model.context=1024", "model.heads=16", "model.attention=dense"
    # The scores alone take 375 GiB. With a power of two that large, JAX 0.12.2's compiler can divide by zero.
    verdict, order = probe(settings, *dense, "batches=[1,6000,16384]")
    assert order == ["build", "round0-batch1", "round0-batch6000", "round1-batch1"]
    layout = verdict["layouts"]["ordinary"]
    assert (layout["does_not_fit"], layout["skipped"]) == ({"batch": 6000, "reason": "out of memory"}, [16384])
    assert verdict["valid"] and not verdict["voids"]


@pytest.mark.slow
def test_an_arm_that_passes_its_time_cap_is_a_result(settings):
    verdict, order = probe(settings, "time_cap_seconds=1", on_start=lambda _, arm: arm.send_signal(signal.SIGSTOP))
    assert order == ["build", "round0-batch1"] and verdict["valid"]
    assert verdict["recommendation"] == ["ordinary: even batch 1 doesn't fit (passed its time cap)."]


@pytest.mark.release
def test_data_that_changes_between_rounds_leaves_no_verdict(settings, tmp_path):
    def change(name, _):
        if name == "round1-ordinary-batch1":
            (tmp_path / "text.txt").write_text(sample_text(seed=1), encoding="utf-8")

    [problem] = probe(settings, on_start=change)[0]["problems"]
    assert problem == "The row hashes of round1-ordinary-batch1 differ from those of round0-ordinary-batch1."


@pytest.mark.release
@pytest.mark.draws
def test_the_streaming_preset_from_the_command_line(settings, tmp_path, capsys):
    small = f"model.init_from={BASE}", f"streaming.folders=[{tmp_path}/a,{tmp_path}/b]", "data.validation_fraction=0.1"
    command = ["--config", "probe_streaming", *settings, *small, "streaming.simulated_mb_per_second=5", "micro_batch=1"]
    assert run([*command, "--dry-run"]) == 0 and "Duration: about" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]
    assert run(command) == 0
    printed = capsys.readouterr().out
    assert "striped (simulated)" in printed and "gain measured" in printed and "simulated drive" in printed
    assert run(["--summarize", f"{tmp_path}/probe"]) == 0 and capsys.readouterr().out == printed
    assert (tmp_path / "probe/report.html").read_text().count("<svg") == 2
    for layout, floors in (("single", 2), ("striped", 0)):
        result = json.loads((tmp_path / f"probe/arms/round0-{layout}-batch2/result.json").read_text())
        assert len(result["floor_seconds"]) == floors and result["steps"][1]["weight_bytes_read"] > 0


@pytest.mark.release
def test_a_damaged_layer_is_an_error_and_not_a_void(settings, tmp_path):
    def damage(name, _):
        layer = next(tmp_path.glob("a/*/layer-0001.bin"))
        layer.write_bytes(bytes(layer.stat().st_size))

    drives = {"one": [f"{tmp_path}/a"], "two": [f"{tmp_path}/b", f"{tmp_path}/c"]}
    streamed = {name: {"streaming.folders": folders} for name, folders in drives.items()}
    layouts = "layouts=" + json.dumps({"held": {"streaming.tier": "resident"}, **streamed})
    plan = load_plan("streaming_demo", [*settings, f"model.init_from={BASE}", "data.validation_fraction=0.1", layouts])
    with pytest.raises(InputError, match=r"Layer 1 .* checksum"):
        run_protocol(plan, damage)
    assert not summarize(plan.folder)["voids"]
    assert json.loads((plan.folder / "rule.json").read_text())["layouts"]["two"]["floor_from"] == "one"


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's counters")
def test_another_processs_reads_are_counted(tmp_path):
    (tmp_path / "big").write_bytes(os.urandom(32 << 20))
    reader = """import os, sys; file = open(sys.argv[1], 'rb'); os.fsync(file.fileno())
os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED); file.read()
print(open('/proc/self/io').read().split()[9], flush=True); sys.stdin.read()"""
    everyone = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    with subprocess.Popen([sys.executable, "-c", reader, tmp_path / "big"], stdin=-1, stdout=-1) as other:
        if (read := int(other.stdout.readline())) < 32 << 20:
            pytest.skip("The folder isn't on a disk.")
        assert sensors.reads_of_others(everyone)[0] >= read


def test_the_battery_and_the_gpu_are_read_or_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr(sensors.sys, "platform", "linux")
    monkeypatch.setattr(sensors, "POWER_SUPPLIES", tmp_path / "supplies")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sensors.on_battery() is None and set(sensors.accelerator().values()) == {None}
    (tmp_path / "supplies/BAT0").mkdir(parents=True)
    for status, expected in (("Discharging\n", True), ("Charging\n", False)):
        (tmp_path / "supplies/BAT0/status").write_text(status)
        assert sensors.on_battery() is expected
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '8000, 16000, [N/A], 1410'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert list(sensors.accelerator().values()) == [8000, 16000, None, 1410]
    with pytest.raises(BitnetError, match="50% of the GPU's memory"):
        watching.wait_until_idle(Options(max_busy=1, idle_wait_seconds=0), on_gpu=True)


@pytest.mark.skipif(not os.path.exists("/proc/stat"), reason="needs Linux's counters")
def test_a_busy_machine_is_not_timed():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            with pytest.raises(BitnetError, match="busy"):
                watching.wait_until_idle(Options(max_busy=0.1 / os.cpu_count(), idle_wait_seconds=0), on_gpu=False)
        finally:
            spinner.kill()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batches=[2,4]", "must start at 1"),
        ("batchs=[1,2]", "Did you mean batches"),
        ("micro_batch=3", "must divide"),
        ("train.batch_size=4", "Use the probe's key `batches`"),
        ("bands={other: [1, 2]}", "no layout"),
        ("bands={ordinary: 1}", "lowest, highest"),
        ("model.widht=1", "Did you mean model.width"),
        ("data.train=nowhere.txt", "nowhere.txt"),
        ("dir=.", "isn't a probe's folder"),
    ],
)
def test_wrong_input_is_refused_before_any_arm(capsys, override, message):
    assert run(["--config", "probe_batch", override]) == 2 and message in capsys.readouterr().err


def test_the_presets_layouts():
    layouts = {name: list(load_plan(name).layouts) for name in presets("probes")}
    assert layouts == {"probe_batch": ["ordinary"], "probe_streaming": ["single", "striped"]}
