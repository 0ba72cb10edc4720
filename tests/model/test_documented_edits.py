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
NORM, PARAMETER, LOSS = re.findall(r"```diff\n--- (.*?)\n(.*?)```", MANUAL, re.DOTALL)
SCRIPT = """
import json, sys, bitnet_jax, jax.numpy as jnp
text, source, *overrides = sys.argv[1:]
train = lambda *more: bitnet_jax.train(bitnet_jax.load_config("quickstart", [*overrides, *more]))
run = train(f"data.validation={text}")
lora = train("run.dir=lora", f"model.init_from={run.run_dir}", "lora.rank=2", f"data.validation={text}")
found = {"matmul": run.matmul, "validated": [run.best_val_loss, lora.best_val_loss]}
models = [bitnet_jax.load(each.run_dir, precision="float32") for each in (run, lora)]
found["loaded"] = [model.evaluate([text]).loss for model in models]
module, variables = models[0].as_flax()
ids = [1, 2, *models[0].generate_ids([1, 2], 6, temperature=0, stop_at_eos=False)]
found["written"] = ids[2:], module.apply(variables, jnp.array([ids]))[0, 1:-1].argmax(-1).tolist()
found["gains"] = sorted(variables["params"]["blocks"][0])
found["continued"] = train("run.dir=continued", f"model.init_from={source}", "train.steps=1").status
try:
    bitnet_jax.export(run.run_dir, "hf", "hf")
except bitnet_jax.InputError as error:
    found["refusal"] = str(error)
print(json.dumps(found))
"""


@pytest.fixture
def run_edited(tmp_path, text_file, held_out, finished_run):
    def run(edit):
        package = Path(bitnet_jax.__file__).parent
        shutil.copytree(package, tmp_path / "bitnet_jax", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(presets()["quickstart"].parent, tmp_path / "configs")
        file, lines = tmp_path / edit[0], edit[1].splitlines()
        old, new = ("".join(f"{line[1:]}\n" for line in lines if not line.startswith(sign)) for sign in "+-")
        assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new))
        command = [sys.executable, "-c", SCRIPT, held_out, finished_run.run_dir, *tiny_overrides(text_file, "run")]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        assert (found["matmul"], found["continued"]) == ("native", "completed")
        assert found["loaded"] == pytest.approx(found["validated"], rel=1e-4)
        assert found["written"][0] == found["written"][1]
        return found, done.stderr

    return run


def test_a_norm(run_edited, tmp_path, held_out):
    found, log = run_edited(NORM)
    assert "Running the Python for the norms" in log and "native int8" in log
    assert "doesn't compute BitNet's" in found["refusal"]
    unedited = bitnet_jax.load(tmp_path / "run", precision="float32").evaluate([held_out]).loss
    assert unedited != pytest.approx(found["loaded"][0], rel=1e-3)


@pytest.mark.release
def test_a_new_parameter(run_edited, tmp_path):
    found, log = run_edited(PARAMETER)
    assert "Running the Python" not in log and "The source has no value_norm" in log
    assert "value_norm" in found["gains"] and "no place for value_norm" in found["refusal"]
    with pytest.raises(InputError, match=r"only one of the two has blocks\.value_norm"):
        bitnet_jax.load(tmp_path / "run")


@pytest.mark.release
def test_a_new_loss(run_edited, tmp_path):
    found, log = run_edited(LOSS)
    assert "Running the Python" not in log and "refusal" not in found
    for name, validated in zip(("run", "lora"), found["validated"], strict=True):
        # The logits' log-sum-exp is about 5.5, so the term adds 0.3.
        assert 0.15 < [row["loss"] for row in read_rows(tmp_path / name) if "loss" in row][-1] - validated < 0.5


def test_the_example_of_looking_inside_runs(finished_run):
    example = re.search(r"## Looking inside\s+```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    script = "import bitnet_jax, jax.numpy as jnp\n" + example.replace("runs/quickstart", str(finished_run.run_dir))
    script += "print(residual_stream.shape, queries.shape, ffn_outputs.shape)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == " ".join(["(2, 1, 9, 32)"] * 3), done.stderr
