"""Traces that a command keeps on disk."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax.export
import pytest

import bitnet_jax
from bitnet_jax.backends import programs
from bitnet_jax.system import recall
from tests.architectures.kinds import EVERYTHING
from tests.formats.models import random_model

PACKAGE = Path(bitnet_jax.__file__).parent
PATCH = "import bitnet_jax.core.model as m; m.FeedForward.gated = lambda self, gate, up: 50 * up"


@pytest.fixture
def settled(monkeypatch, tmp_path):
    monkeypatch.setenv("BITNET_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(recall, "_began_ns", time.time_ns() + 10**10)


def test_a_damaged_entry_or_another_setting_is_traced_again(settled, tmp_path, monkeypatch):
    def get(description, content):
        with recall.recalling():
            return recall.recalled(description, lambda: content)

    assert [get("a", b"1"), get("a", b"2")] == [b"1", b"1"]
    [file] = tmp_path.glob("traces-*/*")
    file.write_bytes(file.read_bytes()[:-1] + b"7")
    assert [get("a", b"3"), get("b", b"4")] == [b"3", b"4"]
    monkeypatch.setenv("MY_KNOB", "0")
    assert get("a", b"5") == b"5"


def test_nothing_is_kept_if_a_file_has_changed_since_the_command_began(settled, tmp_path, monkeypatch):
    monkeypatch.setattr(recall, "_began_ns", 1)
    with recall.recalling():
        assert [recall.recalled("a", lambda own=own: own) for own in (b"1", b"2")] == [b"1", b"2"]
    assert not [*tmp_path.iterdir()]


def test_nothing_is_kept_if_tracing_imports_a_module_of_the_users(settled, tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text("TRACE = b'1'")
    monkeypatch.syspath_prepend(tmp_path)
    with recall.recalling():
        assert recall.recalled("a", lambda: __import__("my_layers").TRACE) == b"1"
    assert not [*tmp_path.glob("traces-*")]


@pytest.mark.slow
def test_a_hybrid_with_experts_writes_the_same_from_its_kept_traces(settled, tmp_path, monkeypatch):
    model = bitnet_jax.load(bitnet_jax.export(random_model(**EVERYTHING), "gguf", tmp_path / "model.gguf"))

    def written():
        return [*model.complete(["a prompt"], max_new_tokens=5, temperature=0, logprobs=True)]

    expected = written()
    with recall.recalling():
        assert written() == expected and any(tmp_path.glob("traces-*/*"))
        programs._exported.cache_clear()
        monkeypatch.delattr(jax.export, "export")
        assert written() == expected


@pytest.mark.slow
def test_a_warm_command_traces_nothing_and_misses_no_edit(finished_run, tmp_path, cache_folder):
    def generate(*options, before="", **variables):
        script = f"{before}\nfrom bitnet_jax.cli import main; main()"
        words = "generate", finished_run.run_dir, "--input", "-", "--logprobs", "--temperature=0", "--max-new-tokens=3"
        variables |= {"BITNET_JAX_CACHE": str(cache_folder), "JAX_LOG_COMPILES": "1"}
        command = [sys.executable, "-c", script, *words, *options]
        done = subprocess.run(
            command, input="the c", cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout, "of_leaves" in done.stderr, "Running the Python" in done.stderr

    shutil.copytree(PACKAGE, tmp_path / "bitnet_jax")
    (tmp_path / "plug_in.py").write_text(PATCH)
    time.sleep(1.1)
    original, traced, _ = generate()
    assert traced and generate() == (original, False, False)
    assert generate("--kv-cache=int8")[0] != original
    patched = generate(before=PATCH)[0]
    assert original != patched == generate(BITNET_JAX_PLUGINS="plug_in.py")[0]

    model = tmp_path / "bitnet_jax/core/model.py"
    source, times = model.read_text(), model.stat()
    old = "ACTIVATIONS[self.config.activation](gate_BTF.astype(jnp.float32)) * up_BTF"
    model.write_text(source.replace(old, "50 * up_BTF".ljust(len(old))))
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    shutil.rmtree(model.parent / "__pycache__", ignore_errors=True)
    time.sleep(1.1)
    assert generate()[::2] == generate()[::2] == (patched, True)
