"""The edits of docs/model.md, made to a copy of the package's source and run on the default path."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.config import presets
from tests.support import ROOT, read_rows, tiny_overrides

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs/model.md").read_text(encoding="utf-8")
DIFFS = dict(re.findall(r"^### ([^\n]*)\n.*?```diff\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE))
SCRIPT = """
import contextlib, json, shutil, sys, bitnet_jax, jax, numpy as np
from tests.support import interrupt_at
text, own, *overrides = sys.argv[1:]
overrides += [each for each in own.split() if each.startswith("model.context")]
def train(name, *more, on_metrics=None):
    settings = [*overrides, f"run.dir={name}", f"data.validation={text}", "train.statistics_every=0", *more]
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", settings), on_metrics)
run = train("run", *own.split())
with contextlib.suppress(KeyboardInterrupt):
    train("resumed", *own.split(), on_metrics=interrupt_at(6))
found = {"matmul": run.matmul, "hashes": [run.weights_sha256, train("resumed", *own.split()).weights_sha256]}
shutil.copy(text, "copy.txt")  # So that a few steps surely lower the validation loss.
lora = train("lora", "model.init_from=run", "lora.rank=2", "data.train=copy.txt", "optimizer.lr=3e-3")
train("continued", "model.init_from=run")
models = [bitnet_jax.load(name, precision="float32") for name in ("run", "lora")]
found["validated"] = [run.best_val_loss, lora.best_val_loss]
found["loaded"] = [each.evaluate([text]).loss for each in models]
module, variables = models[1].as_flax()
ids = [1, 2, *models[1].generate_ids([1, 2], 14, temperature=0, stop_at_eos=False)]
found["written"] = ids[2:], jax.jit(module.apply)(variables, np.array([ids]))[0, 1:-1].argmax(-1).tolist()
found["largest logit"] = float(abs(models[1].logits(ids)).max())
found["block"] = {name: str(jax.tree.map(np.shape, own)) for name, own in variables["params"]["blocks"][0].items()}
for format in ("hf", "gguf"):
    try:
        bitnet_jax.export("run", format, f"export.{format}")
    except bitnet_jax.InputError as error:
        found[format] = str(error)
print(json.dumps(found))
"""


@pytest.fixture
def run_edited(tmp_path, text_file, held_out):
    def run(title, own_settings=""):
        package = Path(bitnet_jax.__file__).parent
        shutil.copytree(package, tmp_path / "bitnet_jax")
        shutil.copytree(presets()["quickstart"].parent, tmp_path / "configs")
        hunks = re.findall(r"--- (.*)\n((?:(?!---).*\n)+)", DIFFS[title])
        assert len({name for name, _ in hunks}) <= 2
        for name, hunk in hunks:
            old, new = ("".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[0] != sign) for sign in "+-")
            text = (tmp_path / name).read_text()
            assert text.count(old) == 1
            (tmp_path / name).write_text(text.replace(old, new))
        command = [sys.executable, "-c", SCRIPT, held_out, own_settings, *tiny_overrides(text_file, "run")]
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        assert found["matmul"] == "native" and len(set(found["hashes"])) == 1 and "Can't check" not in done.stderr
        assert found["loaded"] == pytest.approx(found["validated"], rel=1e-4)
        assert found["loaded"][1] < found["loaded"][0]
        for name in ("lora", "continued"):  # Each starts as the very same model.
            assert read_rows(tmp_path / name)[0]["val_loss"] == pytest.approx(found["validated"][0], rel=1e-4)
        assert found["written"][0] == found["written"][1]
        return found, done.stderr

    return run


def refusals(found, reason):
    return reason in found["hf"] and reason in found["gguf"]


def differs_unedited(run_dir, held_out, found):
    unedited = bitnet_jax.load(run_dir, precision="float32").evaluate([held_out]).loss
    return unedited != pytest.approx(found["loaded"][0], rel=2e-4)


def test_every_diff_has_a_test():
    assert len(DIFFS) == len(re.findall(r"= run_edited\(\"", Path(__file__).read_text("utf-8"))) == 5


@pytest.mark.release
def test_a_norm(run_edited, tmp_path, held_out):
    found, log = run_edited("A norm")
    assert "Running the Python for the norms" in log and "native int8" in log
    assert refusals(found, "doesn't compute BitNet's") and differs_unedited(tmp_path / "run", held_out, found)


@pytest.mark.release
def test_a_new_parameter(run_edited, tmp_path):
    found, log = run_edited("A new parameter")
    assert "Running the Python" not in log and "value_norm" in found["block"] and refusals(found, "for value_norm")
    with pytest.raises(InputError, match=r"only one of the two has blocks\.value_norm"):
        bitnet_jax.load(tmp_path / "run")


def test_a_type_of_layer(run_edited, tmp_path):
    settings = "model.layer_types=[local_attention,full_attention] model.context=48 train.steps=60 eval.every=0"
    found, log = run_edited("A type of layer", settings)
    assert "Running the Python" not in log and refusals(found, "no layer type local_attention")
    with pytest.raises(InputError, match="register_layer_type"):
        bitnet_jax.load(tmp_path / "run")


def test_a_new_key(run_edited, tmp_path):
    found, log = run_edited("A new key", "model.logit_softcap=0.5")
    assert "Running the Python for the loss" in log and refusals(found, "no model.logit_softcap")
    assert 0.4 < found["largest logit"] <= 0.5
    assert all("logit_softcap: 0.5" in (tmp_path / name / "config.yaml").read_text() for name in ("lora", "continued"))


@pytest.mark.release
def test_a_new_loss(run_edited, tmp_path):
    found, log = run_edited("A new loss")
    assert "Running the Python" not in log and not found.keys() & {"hf", "gguf"}
    for name, validated in zip(("run", "lora"), found["validated"], strict=True):
        row = [row for row in read_rows(tmp_path / name) if "loss" in row][-1]
        # The logits' log-sum-exp is about 5.5, so the term adds 0.3.
        assert 0.15 < row["loss"] - validated < 0.5 and 0.2 < row["z_loss"] < 0.4


def test_the_example_of_looking_inside_runs(finished_run):
    example = re.search(r"## Looking inside\s+```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    script = "import bitnet_jax, jax.numpy as jnp\n" + example.replace("runs/quickstart", str(finished_run.run_dir))
    script += "print(residual_stream.shape, queries.shape, ffn_outputs.shape)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == " ".join(["(2, 1, 9, 32)"] * 3), done.stderr
