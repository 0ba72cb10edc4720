import dataclasses
import re

import pytest

from bitnet_jax import Config, InputError, load_config
from bitnet_jax.config import checked, dump_config, flatten, parse_config, presets
from bitnet_jax.config.schema import RULES
from tests.support import ROOT

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=8", "Did you mean model.width"),
        ("train.lr=1", "Did you mean optimizer.lr"),
        ("model.width=wide", "model.width must be a whole number"),
        ("model.layers=2.5", "model.layers must be a whole number"),
        ("model.layers=0", "at least 1"),
        ("model.dropout=1", "below 1"),
        ("optimizer.lr=nan", "finite number"),
        ("model.heads=3", "must divide model.width"),
        ("model.kv_heads=3", "must divide model.heads"),
        ("model.activation=gelu", "one of silu, relu2"),
        ("train.accumulate=7", "must divide train.batch_size"),
        ("train.steps", "section.key=value"),
        ("mesh.data=0", "mesh.data must be"),
        ("distributed.processes=2", "together"),
    ],
)
def test_a_wrong_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_config("quickstart", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  width: 64\n  width: 32\n", "line 3: duplicate key"),
        ("model:\n  width: 64\nmodel:\n  layers: 1\n", "duplicate key"),
        ("model:\n\twidth: 64\n", "not tabs"),
        ("model: 3\n", "is a section"),
        ("- a\n", "must hold sections"),
        ("extends: config.yaml\n", "extends itself"),
        ("extends: quickstrat\n", "Did you mean quickstart"),
        ("format_version: 99\n", "Upgrade bitnet_jax"),
        ("run:\n  dir: !!python/object/apply:os.getcwd []\n", "isn't supported"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "config.yaml")


def test_values_take_their_settings_type():
    config = load_config("quickstart", ["optimizer.lr=3e-4", "distributed.mode=off", "run.dir=007", "train.steps=1e3"])
    assert (config.optimizer.lr, config.distributed.mode, config.run.dir) == (3e-4, "off", "007")
    assert config.train.steps == 1000
    assert load_config("quickstart", ["data.train=[a.txt,b.txt]"]).data.train == ("a.txt", "b.txt")
    assert load_config("quickstart", ["data.train=a #1.txt"]).data.train == ("a #1.txt",)


def test_the_length_set_last_wins():
    assert load_config("quickstart", ["train.epochs=2"]).train.steps is None
    assert load_config("quickstart", ["train.epochs=2", "train.steps=5"]).train.epochs is None


def test_extends_is_relative_to_its_file_and_names_the_run(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "base.yaml").write_text("extends: quickstart\nmodel: {layers: 7}\n")
    (tmp_path / "sub/mine.yaml").write_text("extends: ../base.yaml\nmodel: {ffn: 11}\n")
    config = load_config(tmp_path / "sub/mine.yaml")
    assert (config.model.layers, config.model.ffn, config.run.dir) == (7, 11, "runs/mine")
    assert config.data == load_config("quickstart").data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    text = line_end.join(["run:", "  sample_prompt: café", "", "model:", "  layers: 3"])
    (tmp_path / "c.YML").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "c.YML")
    assert (config.run.sample_prompt, config.model.layers) == ("café", 3)


@pytest.mark.parametrize("prompt", ["null", "3e-4", "a\\nb", "tab\t\n", "{x}: #", "日本", "", "~", "off"])
def test_a_dumped_config_reads_back_the_same(prompt):
    config = load_config("bitnet_2b4t")
    config = dataclasses.replace(config, run=dataclasses.replace(config.run, sample_prompt=prompt))
    assert parse_config(dump_config(config), "dump") == config


def test_a_config_built_in_python_is_checked():
    config = load_config("quickstart")
    with pytest.raises(InputError, match=r"model\.layers"):
        checked(dataclasses.replace(config, model=dataclasses.replace(config.model, layers=-1)))


def test_the_manual_lists_every_key_and_preset():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    quoted = set(re.findall(r"`([\w.]+)", manual))
    quoted |= {f"data.{name}" for name in re.findall(r"^\| `(\w+)`", (ROOT / "docs/data.md").read_text(), re.M)}
    assert {*flatten(Config()), *presets()} - quoted == set()


def test_the_manual_lists_every_key():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/config.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(\w+\.\w+)`", " ".join(rows))) == set(RULES)


def test_the_manuals_links_lead_somewhere():
    pages = {page.resolve(): page.read_text("utf-8") for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
    anchors = {
        (page, re.sub(r"[^\w -]", "", title).lower().replace(" ", "-"))
        for page, text in pages.items()
        for title in ("", *re.findall(r"^#+ (.*)", text, re.MULTILINE))
    }
    for page, text in pages.items():
        for name, anchor in re.findall(r"\]\(([\w./]+\.md|(?=#))#?([\w-]*)\)", text):
            assert ((page.parent / name).resolve() if name else page, anchor) in anchors, (page.name, name, anchor)
