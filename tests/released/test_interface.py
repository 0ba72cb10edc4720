"""A released program keeps working: the names that the docs show, the flags and the config keys."""

import importlib
import json
import pkgutil
import re
from pathlib import Path

import pytest

import bitnet_jax
from tests.released import interface, internals, programs
from tests.support import ROOT

RELEASED = {}
for section, name, facts in map(json.loads, Path(__file__).with_name("interface.jsonl").read_text().splitlines()):
    RELEASED.setdefault(section, {})[name] = facts


@pytest.mark.core
def test_the_public_names_are_those_of_the_manual():
    rows = re.findall(r"^\| `(bitnet_jax[\w.]*)` \| (.*?) \|", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    listed = {f"{module}.{name}" for module, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    modules = "", ".cli", ".formats", ".inference", ".model", ".quant"
    offered = {
        f"bitnet_jax{each}.{name}" for each in modules for name in importlib.import_module(f"bitnet_jax{each}").__all__
    }
    assert listed == offered | {"bitnet_jax.inference.harness.HarnessModel"}
    assert all(pkgutil.resolve_name(name) for name in offered)


@pytest.mark.core
@pytest.mark.parametrize("package", [section for section in RELEASED if section.startswith("bitnet_jax")])
def test_a_package_offers_what_it_did(package):
    assert interface.breaks(RELEASED[package], interface.describe_package(package)) == []


@pytest.mark.parametrize("module", interface.COMMANDS)
def test_a_command_takes_the_flags_that_it_did(module):
    assert interface.breaks(RELEASED[f"python -m {module}"], interface.describe_command(module)) == []


@pytest.mark.core
def test_config_keys_defaults_and_presets_are_kept():
    assert interface.breaks(RELEASED["config"], interface.describe_config()) == []


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_allows_only_changes_that_no_caller_sees(later, is_kept):
    released, current = ({"f": {"parameters": interface.parameters(f)}} for f in (lambda a, b=1, *, c=2: 0, later))
    assert (interface.breaks(released, current) == []) == is_kept


def test_the_quantizers_give_the_released_values(same_as_released):
    same_as_released(internals.quantizers, tolerance=1e-5)


@pytest.mark.core
def test_a_seed_gives_the_released_weights(same_as_released):
    same_as_released(internals.initial_weights, tolerance=1e-5)


def test_the_modules_give_the_released_outputs(same_as_released):
    same_as_released(internals.modules, tolerance=programs.MODULE_TOLERANCE)


@pytest.mark.slow
def test_passes_take_training_batches_and_give_the_released_gradients(same_as_released):
    same_as_released(internals.lora_passes, "resident", tolerance=programs.MODULE_TOLERANCE)


def test_the_documented_options_of_generate_are_taken(stored):
    """They pass through **options, so no signature shows them."""
    model = bitnet_jax.load("muon")
    greedy = model.generate_ids(programs.IDS, 6, temperature=0, stop_at_eos=False)
    assert len(greedy) == 6
    assert model.generate_ids(programs.IDS, 6, top_k=1, top_p=0.5, seed=3, stop_at_eos=False) == greedy
    text = model.generate("the", 6, seed=3, stop_at_eos=False)
    assert model.generate("the", 6, seed=3, stop_at_eos=False, stop=[text[-1]]) == text.partition(text[-1])[0]
