"""Each signal here comes at a moment that the test picks, in a place that drops or rewraps exceptions."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

import bitnet_jax
from bitnet_jax import StorageError
from bitnet_jax.ablation.processes import helper_process
from bitnet_jax.system.signals import RETRY_SECONDS, run_command, stopping_on_signals
from bitnet_jax.training import exports, run
from tests.support import ROOT, read_summary

STOPS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}
each_signal = pytest.mark.parametrize("number", STOPS, ids=lambda number: number.name)


def in_a_gc_callback(number):
    def callback(*_):
        gc.callbacks.remove(callback)
        signal.raise_signal(number)

    gc.callbacks.append(callback)
    gc.collect(0)


def in_a_finalizer(number):
    type("Doomed", (), {"__del__": lambda _: signal.raise_signal(number)})()


def in_a_bare_except(number):
    with suppress(BaseException):
        signal.raise_signal(number)


def in_a_library_that_rewraps(number):
    in_a_bare_except(number)
    raise ImportError("initialization failed")


@each_signal
@pytest.mark.core
@pytest.mark.parametrize(
    ("send", "seconds"),
    [
        *((send, 0) for send in (in_a_gc_callback, in_a_finalizer, in_a_bare_except, in_a_library_that_rewraps)),
        *((send, 60) for send in (in_a_gc_callback, in_a_finalizer)),
    ],
)
def test_a_dropped_signal_is_raised_again_in_silence(monkeypatch, send, number, seconds):
    unraisable, numbers = [], STOPS
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    handlers, has_waited = list(map(signal.getsignal, numbers)), False
    with pytest.raises(STOPS[number]), stopping_on_signals():
        send(number)
        has_waited = seconds and not threading.Event().wait(seconds)
    assert not has_waited and not unraisable
    assert list(map(signal.getsignal, numbers)) == handlers


def test_only_a_second_ctrl_c_cuts_the_cleaning_up_short():
    done = []
    with pytest.raises(KeyboardInterrupt), stopping_on_signals():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            time.sleep(2 * RETRY_SECONDS)
            signal.raise_signal(signal.SIGTERM)
            done.append("cleaned")
            signal.raise_signal(signal.SIGINT)
            done.append("ignored")
    assert done == ["cleaned"]


def test_a_block_begun_while_handling_an_old_interrupt_can_be_stopped():
    done = []
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(SystemExit), stopping_on_signals():
            signal.raise_signal(signal.SIGTERM)
            done.append("ignored")
    assert not done


def test_a_deferring_block_takes_over_a_dropped_signal_and_keeps_it_from_inner_blocks():
    seen = []
    with pytest.raises(SystemExit, match="143"), stopping_on_signals():
        in_a_gc_callback(signal.SIGTERM)
        with stopping_on_signals(defers=True) as request:
            with stopping_on_signals():
                time.sleep(2 * RETRY_SECONDS)
            seen.append(request.signal_number)
    assert seen == [signal.SIGTERM]


def test_a_signal_does_not_hide_a_failed_save():
    with pytest.raises(StorageError), stopping_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise StorageError("The disk is full.")


def test_a_signal_waits_for_an_import(tmp_path, monkeypatch):
    (tmp_path / "interrupted.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nis_whole = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), stopping_on_signals():
        __import__("interrupted")
    assert sys.modules.pop("interrupted").is_whole


def test_a_helper_leaves_ctrl_c_to_its_parent():
    with helper_process([sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGINT)"]) as helper:
        assert helper.wait() == 0
    with (
        pytest.raises(KeyboardInterrupt),
        helper_process([sys.executable, "-c", "import time; time.sleep(60)"]) as helper,
    ):
        signal.raise_signal(signal.SIGINT)
    assert helper.returncode == -signal.SIGKILL


@pytest.mark.parametrize(("module", "name"), [(run, "find_devices"), (exports, "write")], ids=["start-up", "export"])
def test_train_stops_for_a_ctrl_c_in_a_gc_callback(tiny, finished_run, monkeypatch, module, name):
    def signalled(*arguments):
        in_a_gc_callback(signal.SIGINT)
        return original(*arguments)

    original = getattr(module, name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, signalled)
        bitnet_jax.train(tiny())
    folder = tiny().run.dir
    has_completed = os.path.exists(f"{folder}/summary.json") and read_summary(folder)["status"] == "completed"
    assert has_completed == (name == "write")


def test_a_command_stops_where_the_signal_finds_it():
    def command():
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    went_on = []
    assert run_command(command) == 130 and not went_on


# Runs an entry point, and signals it when it first imports a library, or when it exits.
SIGNALLED_PROGRAM = """
import atexit, runpy, signal, sys
number, moment, entry = int(sys.argv.pop(1)), sys.argv.pop(1), sys.argv.pop(1)
class Finder:
    def find_spec(self, name, *_):
        if name == moment:
            signal.raise_signal(number)
sys.meta_path.insert(0, Finder())
if moment == "exit":
    atexit.register(lambda: signal.raise_signal(number))
if entry == "bitnet-jax":
    from bitnet_jax.cli import main
    main()
runpy.run_module(entry, run_name="__main__", alter_sys=True)
"""


def run_signalled(number, moment, entry):
    command = [sys.executable, "-c", SIGNALLED_PROGRAM, str(int(number)), moment, entry, "--help"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("entry", "number"),
    [
        ("bitnet-jax", signal.SIGINT),
        ("bitnet_jax", signal.SIGTERM),
        pytest.param("experiments.run", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("experiments.ablate", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("experiments.probe", signal.SIGINT, marks=pytest.mark.slow),
    ],
)
def test_a_signal_during_the_imports_prints_no_traceback(entry, number):
    ended = run_signalled(number, "yaml", entry)
    assert ended.returncode == 128 + number and "Traceback" not in ended.stderr


@each_signal
def test_a_signal_during_the_exit_is_not_dropped(number):
    ended = run_signalled(number, "exit", "bitnet-jax")
    assert ended.returncode == -number and not ended.stderr


def test_little_is_imported_before_signals_are_handled():
    program = (
        "import json, sys; old = {*sys.modules}; import bitnet_jax.cli; print(json.dumps([*{*sys.modules} - old]))"
    )
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT))
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"bitnet_jax"}
    assert not {"logging", "argparse", "dataclasses"} & set(loaded)
