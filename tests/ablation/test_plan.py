from pathlib import Path

import pytest

from bitnet_jax import InputError, load_config
from bitnet_jax.ablation.arms import folder_name
from bitnet_jax.ablation.plan import load_ablation
from bitnet_jax.config import presets

ARMS = "base: quickstart\narms: {a: {}, b: {model.weights: float}}\n"


@pytest.fixture
def load(tmp_path):
    def read(text, *overrides):
        (tmp_path / "study.yaml").write_text(text, encoding="utf-8")
        return load_ablation(tmp_path / "study.yaml", overrides)

    return read


def test_the_shipped_ablations_load_by_name():
    shipped = presets("ablations")
    assert [load_ablation(name).name for name in shipped] == list(shipped)


def test_a_grid_is_every_combination_seed_by_seed(load):
    ablation = load("base: quickstart\ngrid: {optimizer.lr: [3e-4, 0.01], model: {layers: [1, 2]}}\nseeds: [5, 7]")
    configs = [trial.config for trial in ablation.trials]
    found = [(config.run.seed, config.optimizer.lr, config.model.layers) for config in configs]
    assert found == [(seed, rate, layers) for seed in (5, 7) for rate in (3e-4, 0.01) for layers in (1, 2)]
    assert ablation.baseline == "lr=3e-4 layers=1" and len({config.run.dir for config in configs}) == 8
    assert ablation.root.local == Path("runs/study").resolve()


def test_the_command_line_beats_an_arm_which_beats_the_settings_and_the_base(load, tmp_path, caplog):
    (tmp_path / "base.yaml").write_text("model: {layers: 1, ffn: 1, context: 2, window: 1}")
    text = """{base: base.yaml, settings: {model.ffn: 2, model.context: 3, model.window: 2},
        arms: {a: {model.context: 4, model.window: 3}, b: }}"""
    ablation = load(text, "model.window=9", "seeds=4", "baseline=b", "run.dir=a #b")
    models = [trial.config.model for trial in ablation.trials]
    assert [(model.layers, model.ffn, model.context, model.window) for model in models] == [(1, 2, 4, 9), (1, 2, 3, 9)]
    assert (ablation.baseline, ablation.options.seeds, ablation.root.local.name) == ("b", (4,), "a #b")
    assert "model.window replaces the value that these arms set: a" in caplog.text


def test_values_mean_what_they_mean_in_a_config(load, tmp_path):
    text = r"""
  run.sample_prompt: "it's # [é]\n😀 \\n"
  data.separator: \n\n
  model.document_mask: off
  optimizer.clip:
  data.train:
    - path: a, b.txt
      weight: 1e-1
      separator: \t
    - {path: [c.txt, 'null'], weight: 2}
"""
    (tmp_path / "direct.yaml").write_text("  extends: quickstart" + text, encoding="utf-8")
    config = load(f"{ARMS}settings:{text}").trials[0].config
    assert config == load_config(tmp_path / "direct.yaml", [f"run.dir={config.run.dir}"])


def test_python_values_are_taken_too(tmp_path):
    arm = {"optimizer.clip": None, "model.tie_head": False, "optimizer.lr": 1e-5, "data.train": [tmp_path / "a"]}
    config = load_ablation({"base": "quickstart", "arms": {1: arm}, "dir": tmp_path}).trials[0].config
    assert (config.optimizer.clip, config.model.tie_head, config.optimizer.lr) == (None, False, 1e-5)
    assert config.data.train == (str(tmp_path / "a"),)


def test_any_name_is_a_safe_and_distinct_folder():
    names = ["a", "A", "../a", "/a", "a ", ".", "..", "猫", "犬", "x" * 300, "x" * 301, "report.html", "-rf", "\ud800"]
    folders = [folder_name(name) for name in names]
    assert len({folder.lower() for folder in folders}) == len(names) and folders[0] == "a"
    assert all(folder[0].isalnum() and "/" not in folder and len(folder) < 80 for folder in folders)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("base: quickstart", [], "either `arms` or `grid`"),
        (ARMS + "grid: {model.layers: [1]}", [], "not both"),
        ("arms: {a: {}}", [], "base is missing"),
        ("model: {width: 64}", [], "go under `settings:`"),
        (ARMS, ["seed=1"], "Did you mean seeds"),
        (ARMS, ["seeds=[1,1]"], "different numbers"),
        (ARMS, ["seeds=[]"], "different numbers"),
        (ARMS, ["run.seed=1"], r"seeds=\[1\]"),
        (ARMS, ["baseline=c"], "no arm"),
        (ARMS, ["parallel=0"], "at least 1"),
        (ARMS, ["parallel=2", "in_process=true"], "one run at a time"),
        (ARMS, ["arms=[a,b]"], "each arm's name"),
        (ARMS, ["arms={a: {}, z: {optimizer.rl: 1}}"], "arm z: Unknown config key optimizer.rl"),
        (ARMS, ["arms={a: {run.dir: x}}"], "Use the key `dir`"),
        (ARMS, ["grid={model.heads: [4, 7]}"], "arm heads=7: model.heads"),
        (ARMS, ["grid={model.layers: 2}"], "must list its values"),
        (ARMS, ["grid={model.layers: [2, 2]}"], "twice"),
        (ARMS + "format_version: 9", [], "Upgrade"),
    ],
)
def test_mistakes_are_named(load, text, overrides, message):
    with pytest.raises(InputError, match=message):
        load(text, *overrides)
