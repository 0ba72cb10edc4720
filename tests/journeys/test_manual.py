"""The manual's measured examples, run as they are printed, on one device. Each must give the figure on its page."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, read_rows, read_summary


class Page:
    def __init__(self, name, folder):
        self.text, self._folder = (ROOT / name).read_text(encoding="utf-8"), folder

    def block(self, language, containing):
        [found] = [each for each in re.findall(rf"```{language}\n(.*?)```", self.text, re.DOTALL) if containing in each]
        return found

    def figures(self, label):
        """The numbers after a table's first cell."""
        [cells] = re.findall(rf"^\| {re.escape(label)} \|(.*)$", self.text, re.MULTILINE)
        return [*map(float, re.findall(r"\d+(?:\.\d+)?", cells))]

    def save(self, name, containing):
        (self._folder / name).write_text(self.block("yaml", containing))

    def python(self, *arguments):
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT), "XLA_FLAGS": ""}
        done = subprocess.run([sys.executable, *arguments], cwd=self._folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def command(self, line, *more):
        assert line in self.text
        return self.python("-m", "bitnet_jax", *shlex.split(line)[1:], *more)


def check_finetuning(folder, column):
    page = Page("docs/finetuning.md", folder)
    page.save("tune.yaml", "# tune.yaml")
    page.command("bitnet-jax train --config tune.yaml", "data.validation=held_out.jsonl", "run.sample_tokens=0")
    page.command("bitnet-jax export runs/tune --format gguf --merge --output tuned.gguf")
    merged = json.loads(page.python("-m", "bitnet_jax", "eval", "tuned.gguf", "held_out.jsonl", "--json"))["loss"]
    before, after = read_rows(folder / "runs/tune")[0]["val_loss"], read_summary(folder / "runs/tune")["best_val_loss"]
    # The base is trained on this Python's own library, so its loss on other text varies with the version.
    assert before == pytest.approx(page.figures("the base")[column], rel=0.1)
    assert after == pytest.approx(page.figures("with adapters")[column], rel=0.1)
    assert merged == pytest.approx(after, abs=0.01)
    assert merged == pytest.approx(page.figures("exported with `--merge`")[column], rel=0.1)


@pytest.mark.slow
def test_the_quick_start_the_walk_through_and_the_lora_example(tmp_path):
    page = Page("docs/walkthrough.md", tmp_path)
    page.command("bitnet-jax train --config quickstart run.dir=runs/base")
    low, high = map(float, re.search(r"between (\S+) and (\S+) bits per byte", Page("README.md", None).text).groups())
    assert low < (bits := read_summary(tmp_path / "runs/base")["val_bits_per_byte"]) < high
    assert sys.version_info[:2] != (3, 13) or bits == pytest.approx(page.figures("pretraining")[0], abs=0.05)

    page.python("-c", page.block("python", "held_out.append"))
    page.save("chat.yaml", "chat_template")
    page.command("bitnet-jax train --config chat.yaml")
    right = int(page.python("-c", page.block("python", "of 60")).split()[0])
    assert right >= page.figures("held-out questions answered word for word, in `chat`")[0] - 1

    (tmp_path / "runs/base").rename(tmp_path / "runs/quickstart")
    page.python("-c", Page("docs/finetuning.md", None).block("python", "questions.jsonl"))
    check_finetuning(tmp_path, column=0)


@pytest.mark.release
@pytest.mark.skipif("BITNET_JAX_GSM8K" not in os.environ, reason="BITNET_JAX_GSM8K names no copy of its test.jsonl")
def test_the_lora_example_on_gsm8k(tmp_path):
    lines = Path(os.environ["BITNET_JAX_GSM8K"]).read_text(encoding="utf-8").splitlines(keepends=True)
    for name, own in (("questions.jsonl", lines[:1200]), ("held_out.jsonl", lines[1200:])):
        (tmp_path / name).write_text("".join(own), encoding="utf-8")
    Page("README.md", tmp_path).python("-m", "experiments.run", "--config", "quickstart")
    check_finetuning(tmp_path, column=1)
