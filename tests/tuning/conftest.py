import pytest

import bitnet_jax
from tests.chat.styles import chat, write_jsonl
from tests.support import as_both, sample_text, tiny_overrides

USUAL = """mesh.data=1 train.steps=4 train.batch_size=4 train.log_every=2 train.precision=float32
    train.statistics_every=0 run.sample_tokens=0 eval.every=0"""


@pytest.fixture
def tune(finished_run, held_out, tmp_path):
    """Makes the config of a short tune of the tiny run, with the quick start as its preset."""

    def make(*overrides, name="tune"):
        data = " ".join(as_both(held_out))
        settings = f"{USUAL} {data} model.init_from={finished_run.run_dir} run.dir={tmp_path / name}"
        return bitnet_jax.load_config("quickstart", [*settings.split(), *overrides])

    return make


@pytest.fixture(scope="session")
def adapted(finished_run, tmp_path_factory):
    """A LoRA run on the tiny one, and the text that it was tuned on."""
    folder = tmp_path_factory.mktemp("adapted")
    (text := folder / "text.txt").write_text(sample_text(seed=2, lines=30).upper())
    settings = f"""{USUAL} model.init_from={finished_run.run_dir} {" ".join(as_both(text))}
        lora.rank=2 lora.alpha=3 train.steps=12 optimizer.lr=0.03 run.dir={folder}/run"""
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", settings.split())), text


@pytest.fixture(scope="session")
def chatml_base(tmp_path_factory):
    """It has ChatML's tokens, and has seen only short documents of plain text. With conversations to tune it on."""
    folder = tmp_path_factory.mktemp("chatml_base")
    texts = write_jsonl(folder / "texts.jsonl", ({"text": line} for line in sample_text(seed=0).splitlines()))
    settings = "tokenizer.chat_template=chatml model.context=64 train.steps=100 optimizer.lr=0.01 eval.every=0"
    config = bitnet_jax.load_config("quickstart", [*tiny_overrides(texts, folder / "run"), *settings.split()])
    base = bitnet_jax.train(bitnet_jax.config.override(config, ["checkpoint.every_steps=0"])).run_dir
    return base, write_jsonl(folder / "chats.jsonl", ({"messages": chat(f"{n}?", "fish")} for n in range(40)))
