"""The notebooks, executed in a real kernel at a small size."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from packaging.requirements import Requirement

import experiments.ablate
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.formats.opening import open_model
from tests.reporting.made_up import Page
from tests.support import has_rows, read_rows, read_summary, tiny_overrides, wait_until

NOTEBOOKS = Path(experiments.ablate.__file__).parent / "notebooks"


def open_notebook(name, **settings):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += "".join(f"\n{key} = {value!r}" for key, value in settings.items())
    return notebook, cells


def client_of(notebook, folder):
    return NotebookClient(notebook, timeout=300, kernel_name="python3", resources={"metadata": {"path": str(folder)}})


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def shown(cell):
    (html,) = [output.data["text/html"] for output in cell.outputs if "data" in output]
    return Page(html)


@pytest.fixture(autouse=True)
def private_kernel(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


@pytest.mark.parametrize("name", ["colab", "ablation", "chat"])
def test_a_notebook_is_valid_and_has_no_outputs(name):
    notebook, _ = open_notebook(name)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("name", ["colab", "ablation", "chat"])
@pytest.mark.parametrize(
    ("source", "url"),
    [
        ("/my drive/a;b", "file:///my%20drive/a%3Bb"),
        ("https://example.org/b.git@v1", "git+https://example.org/b.git@v1"),
        ("git+ssh://git@example.org/b.git", "git+ssh://git@example.org/b.git"),
    ],
)
def test_the_install_takes_a_path_or_a_git_url(name, source, url, monkeypatch):
    commands = []

    def pip(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, 1, "", "pip's reason")

    monkeypatch.setattr(subprocess, "run", pip)
    _, cells = open_notebook(name, SOURCE=source)
    with pytest.raises(RuntimeError, match="pip's reason"):
        exec(f"{cells['settings'].source}\n{cells['install'].source}", {})
    assert Requirement(commands[0][-1]).url == url


@pytest.mark.release
def test_the_colab_notebook_saves_on_an_interrupt_then_resumes_samples_and_exports(text_file, tmp_path):
    run = tmp_path / "my drive" / "run"
    overrides = [*tiny_overrides(text_file, run)[:-1], "checkpoint.every_steps=0", "eval.every=0"]
    notebook, cells = open_notebook(
        "colab", CONFIG="quickstart", FOLDER="my drive", OVERRIDES=[*overrides, "train.steps=1000000"]
    )
    client = client_of(notebook, tmp_path)

    def interrupt():
        wait_until(lambda: has_rows(run, 3))
        client.km.provisioner.process.send_signal(2)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(Exception, match="KeyboardInterrupt"):
        client.execute()
    stopped = read_summary(run)
    assert stopped["status"] == "interrupted" and stopped["checkpoint_step"] == stopped["step"] >= 6
    assert "cpu" in printed(cells["device"])

    steps = stopped["step"] // 2 * 2 + 8
    notebook, cells = open_notebook(
        "colab", CONFIG="quickstart", FOLDER="my drive", OVERRIDES=[*overrides, f"train.steps={steps}"]
    )
    notebook.cells += [nbformat.v4.new_code_cell(cells[name].source) for name in ("train", "export")]
    client_of(notebook, tmp_path).execute()
    assert f"Resuming at step {stopped['step']}" in printed(cells["train"])
    assert [row["step"] for row in read_rows(run) if "loss" in row] == list(range(2, steps + 1, 2))
    training, validation = shown(cells["train"]).lines("Loss")
    assert (len(training), len(validation)) == (min(steps // 2, 400), 1)
    assert printed(cells["sample"]).startswith("def ")
    assert json.loads((run.parent / "hf" / "config.json").read_text())["hidden_size"] == 32
    assert "already finished" in printed(notebook.cells[-2])


@pytest.mark.release
def test_the_colab_notebook_starts_from_a_plan_and_keeps_it(text_file, tmp_path):
    notebook, cells = open_notebook("colab", FOLDER="runs", MINUTES=3, OVERRIDES=[f"data.train={text_file}"])
    notebook.cells += [nbformat.v4.new_code_cell(cells[name].source) for name in ("plan", "train")]
    client_of(notebook, tmp_path).execute()
    assert f"in {read_summary(tmp_path / 'runs/run')['step']:,} steps" in printed(cells["plan"])
    assert "MINUTES isn't used" in printed(notebook.cells[-2]) and "already finished" in printed(notebook.cells[-1])


@pytest.mark.release
def test_the_ablation_notebook_compares_its_arms(text_file, tmp_path):
    overrides = [*tiny_overrides(text_file, tmp_path / "arms"), "seeds=[0,1]", "train.steps=4"]
    notebook, cells = open_notebook("ablation", OVERRIDES=overrides)
    client_of(notebook, tmp_path).execute()
    table = shown(cells["table"]).texts
    assert {"ternary", "float", "median scale", "baseline"} <= set(table) and table.count("2/2") == 3
    ((_, frame),) = shown(cells["report"]).elements
    assert len(Page(frame["srcdoc"]).lines("Training loss")) == 3


@pytest.mark.release
def test_the_chat_notebook_pretrains_tunes_evaluates_and_exports(text_file, tmp_path):
    small = ["train.steps=2", "train.batch_size=4", "model.context=256", "optimizer.name=adamw"]
    pretraining = [*tiny_overrides(text_file, "")[:-1], "model.layers=1", *small]
    notebook, cells = open_notebook("chat", FOLDER="my runs", PRETRAINING=pretraining, TUNING=small)
    client_of(notebook, tmp_path).execute()
    assert "<|im_start|>assistant\n[[Its " in printed(cells["show"])
    loss = float(re.search(r"answers: (\S+)\nRight: \d+ of 60", printed(cells["evaluate"]))[1])
    assert loss == pytest.approx(read_summary(tmp_path / "my runs/chat")["val_loss"], rel=0.01)
    assert open_model(tmp_path / "my runs/chat.gguf").conventions.chat_template == BUILT_IN["chatml"]
