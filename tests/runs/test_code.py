"""A run records the code that shapes its result."""

import runpy
import shutil

import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.training import code
from bitnet_jax.training.optimizers import OPTIMIZERS
from tests.support import tiny_overrides

PLUGIN = """
import optax, bitnet_jax
MOMENTUM, ARMS = 0.9, 2
def scaled(rate, factor=2):
    return rate * factor
@bitnet_jax.register_optimizer
def own(config, rate):
    return optax.sgd(scaled(rate), MOMENTUM)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes the source that is fingerprinted, and not the code that runs."""
    shutil.copytree(code._PACKAGE, copy := tmp_path / "source", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    monkeypatch.setattr(code, "_PACKAGE", copy)

    def replace(old, new, file=copy / "core/model.py"):
        text = file.read_text()
        assert old in text
        file.write_text(text.replace(old, new))

    return replace


def test_a_resume_names_an_edited_file_and_no_comment(finished_run, tiny, tmp_path, edit, capsys):
    shutil.copytree(finished_run.run_dir, tmp_path / "run")
    edit("# The residual stream stays", "# It stays")
    edit('"""RoPE on a', '"""Pairs')
    bitnet_jax.train(tiny())
    assert "code has changed" not in capsys.readouterr().err
    edit("INIT_STD = 0.02", "INIT_STD = 0.03")
    bitnet_jax.train(tiny())
    assert "The code has changed since this run was trained: core/model.py." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("0.9", "0.8", True),
        ("factor=2", "factor=3", True),
        ("rate *", "rate /", True),
        ("sgd", "adam", True),
        (", 2\n", ", 3\n", False),
    ],
)
def test_a_plug_in_counts_with_what_it_uses(tiny, tmp_path, monkeypatch, old, new, counts):
    def fingerprint(source):
        monkeypatch.setattr(OPTIMIZERS, "_all", {})
        (tmp_path / "plugin.py").write_text(source)
        runpy.run_path(str(tmp_path / "plugin.py"))
        return code.code_of(tiny("optimizer.name=own"))

    assert code.edits_since([fingerprint(PLUGIN)], fingerprint(PLUGIN.replace(old, new))) == "the plug-in own" * counts


@pytest.mark.slow
def test_an_ablation_mixes_no_code(text_file, tmp_path, edit, monkeypatch, capsys):
    def ablate(seeds):
        study = {"base": "quickstart", "arms": {"a": {}}, "seeds": seeds, "in_process": True}
        return bitnet_jax.ablate(study, tiny_overrides(text_file, tmp_path / "study")).arms["a"].runs

    def edit_then_train(*arguments):
        edit("INIT_STD = 0.02", "INIT_STD = 0.03")
        return train(*arguments)

    ablate([0])
    with monkeypatch.context() as patch:
        train = bitnet_jax.train
        patch.setattr("bitnet_jax.training.run.train", edit_then_train)
        assert [run.status for run in ablate([0, 1])] == ["completed", "failed"]
    with pytest.raises(InputError, match=r"the code has changed: core/model\.py"):
        ablate([0])
    monkeypatch.setattr(code, "__version__", "a later release")
    bitnet_jax.errors.warn_once.cache_clear()
    assert ablate([0])[0].status == "completed" and "Another release" in capsys.readouterr().err
