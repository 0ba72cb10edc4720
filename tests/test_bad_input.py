"""Huge numbers, YAML that expands or nests without end, and text that a terminal would obey."""

import contextlib
import io
import random
import re
import subprocess
import sys
import typing

import pytest

import bitnet_jax
from bitnet_jax import InputError, cli, load_config
from bitnet_jax.ablation import plan as ablation
from bitnet_jax.config import Config, flatten
from bitnet_jax.errors import exit_status_of
from experiments.probe import plan as probe
from tests.support import ROOT

ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"
OBEYED = re.compile("[\x1b\x07\x9b\u202e]")


def huge_settings(cls, kind, prefix=""):
    """An override with a huge value for each key of `cls` that takes numbers of `kind`."""
    rng = random.Random(0)
    for name, hint in typing.get_type_hints(cls).items():
        if hint in (kind, kind | None, tuple[kind, ...]):
            value = f"{rng.randint(1, 9)}e{rng.choice([10, 18, 19, 30, 100])}"
            yield f"{prefix}{name}=" + (f"[1,{value}]" if hint == tuple[kind, ...] else value)


def huge_run_settings(kind):
    sections = {key.partition(".")[0] for key in flatten(Config())}
    hints = typing.get_type_hints(Config)
    return [text for section in sorted(sections) for text in huge_settings(hints[section], kind, f"{section}.")]


@pytest.mark.parametrize("kind", [int, float])
def test_every_huge_setting_works_or_is_refused_by_name(kind, tiny):
    """All that are accepted go into one run, as a run for each would take minutes."""
    accepted = []
    for setting in huge_run_settings(kind):
        try:
            tiny(setting)
            accepted.append(setting)
        except InputError as error:
            assert setting.partition(".")[0] in str(error)
    while True:
        try:
            # The steps come last, as they replace a number of epochs that would take for ever.
            result = bitnet_jax.train(tiny(*accepted, "train.steps=12"))
            break
        except InputError as error:
            named = [setting for setting in accepted if setting.partition("=")[0] in str(error)]
            assert named, error
            accepted = [setting for setting in accepted if setting not in named]
    assert result.status == "completed" or (kind is float and result.status == "diverged")
    kept = {
        int: {"train.log_every", "eval.every", "checkpoint.keep", "data.max_tokens", "data.max_record_bytes"},
        float: {"checkpoint.every_minutes", "eval.min_delta", "model.rope_base"},
    }
    assert kept[kind] <= {setting.partition("=")[0] for setting in accepted}


@pytest.mark.parametrize("setting", ["model.window=1e10", "optimizer.warmup_steps=1e10", "model.width=1e18"])
def test_a_number_that_a_device_cannot_hold_is_refused_at_once(setting):
    key = setting.partition("=")[0]
    with pytest.raises(InputError, match=f"{key} must be at most 2,147,483,647"):
        load_config("quickstart", setting)
    with pytest.raises(InputError, match=f"{key} must be at most"):
        ablation.load_ablation("twins", setting)
    with pytest.raises(InputError, match=f"{key} must be at most"):
        probe.load_plan("quickstart", setting)


@pytest.mark.parametrize("key", ["optimizer.clip", "data.max_tokens"])
def test_a_number_that_would_become_infinite_is_refused(key):
    with pytest.raises(InputError, match=f"{key} must be at most"):
        load_config("quickstart", f"{key}=1e308")


def test_a_batch_that_no_host_could_gather_is_refused_at_once():
    with pytest.raises(InputError, match=r"train\.batch_size must be at most"):
        load_config("quickstart", "train.batch_size=1e9")
    with pytest.raises(InputError, match="tokens a step"):
        load_config("quickstart", ["train.batch_size=1e7", "model.context=4096"])


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_aliases_that_multiply_are_refused_wherever_yaml_is_read(tmp_path):
    levels = [f"k{level}: &k{level} [{', '.join([f'*k{level - 1}'] * 9)}]" for level in range(1, 12)]
    (tmp_path / "lists.yaml").write_text("\n".join(["k0: &k0 [x]", *levels]))
    merges = [f"k{level}: &k{level} {{{', '.join([f'<<: *k{level - 1}'] * 9)}}}" for level in range(1, 12)]
    (tmp_path / "merges.yaml").write_text("\n".join(["k0: &k0 {x: y}", *merges]))
    (tmp_path / "text.yaml").write_text(f"a: &a {'x' * 100_000}\nb: &b [{'*a, ' * 300}]\nc: [{'*b, ' * 300}]")
    program = f"""
import pathlib, resource, bitnet_jax
from bitnet_jax.ablation.plan import load_ablation
from experiments.probe.plan import load_plan
def override(path):
    bitnet_jax.load_config("quickstart", "data.train={{" + path.read_text().replace("\\n", ", ") + "}}")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
for path in pathlib.Path({str(tmp_path)!r}).iterdir():
    for load in (bitnet_jax.load_config, load_ablation, load_plan, override):
        try:
            load(path)
        except bitnet_jax.InputError as error:
            print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("aliases (*name) expand") == 12, done.stderr[-1000:]


def test_ordinary_aliases_work(tmp_path):
    text = "data: {train: [&a {path: &p [a.csv, b.csv], text_key: q}, {<<: *a, text_key: r}], validation: *p}"
    (tmp_path / "a.yaml").write_text(text)
    data = load_config(tmp_path / "a.yaml").data
    assert [(source.path, source.text_key) for source in data.train] == [(data.validation, "q"), (data.validation, "r")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 5000 + "]" * 5000, "nested more than 16 levels"),
        ("&a [*a]", "an alias that refers to itself"),
        (r'"\UFFFFFFFF"', "not valid YAML"),
        ('"a\x1bb"', r"line 1: .* U\+001B"),
        ("[[" + "x, " * 2000 + "]]", "must be text"),
    ],
    ids=["deep", "loop", "escape", "control", "long"],
)
def test_strange_yaml_gets_a_short_and_true_message(value, message, tmp_path):
    (tmp_path / "a.yaml").write_text(f"data.train: {value}")
    for arguments in ([tmp_path / "a.yaml"], ["quickstart", f"data.train=[{value}]"]):
        with pytest.raises(InputError, match=message) as caught:
            load_config(*arguments)
        assert len(str(caught.value)) < 500


def test_names_reach_neither_the_log_nor_a_report_nor_an_error_as_codes(tmp_path, capsys):
    folder = tmp_path / f"books{ESCAPE}"
    folder.mkdir()
    (folder / "a.txt").write_text("Some words. " * 50)
    (folder / "cover.png").write_bytes(b"\x89PNG")
    command = ["prepare", "--config", "quickstart", "tokenizer.kind=byte", f"data.cache_dir={folder}/.cache"]
    assert cli.run([*command, f"data.train={folder}"]) == 0
    assert cli.run([*command, f"data.train={folder}/none.txt"]) == 2
    out, errors = capsys.readouterr()
    assert "books\ufffd]0;title" in out and errors.count("books\ufffd]0;title") >= 2
    assert not OBEYED.search(out + errors)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_whatever_a_command_prints_is_harmless_on_a_terminal_and_exact_in_a_pipe(is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    with contextlib.redirect_stdout(screen):
        exit_status_of(lambda: print(f"é\t{ESCAPE}", flush=True))
    assert screen.getvalue() == ("é\t\ufffd]0;title\ufffd\ufffd2J\ufffd\n" if is_terminal else f"é\t{ESCAPE}\n")
