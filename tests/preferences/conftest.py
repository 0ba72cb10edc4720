import random

import pytest

import bitnet_jax
from tests.chat.styles import write_jsonl
from tests.support import tiny_overrides

LETTERS = "abcdef"


def words(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(LETTERS, k=4)) for _ in range(count)]


@pytest.fixture(scope="session")
def guesser(tmp_path_factory):
    """A ternary chat model that answers any word with y or n at random."""
    folder, rng = tmp_path_factory.mktemp("guesser"), random.Random(0)
    records = (
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": rng.choice("yn")}]}
        for word in words(0, 400)
    )
    settings = """tokenizer.kind=char tokenizer.chat_template=chatml model.context=128 train.steps=60 eval.every=0
        train.batch_size=4 optimizer.lr=0.01 checkpoint.every_steps=0 train.log_every=50 train.statistics_every=0"""
    overrides = tiny_overrides(write_jsonl(folder / "chats.jsonl", records), folder / "run")
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", [*overrides, *settings.split()])).run_dir


@pytest.fixture
def tuning(guesser, tmp_path):
    """Makes the config of a run that teaches it to say whether the word has an a."""
    records = [
        {"prompt": word, "answer": right, "chosen": right, "rejected": wrong}
        for word in dict.fromkeys(words(1, 900))
        for right, wrong in ["yn" if "a" in word else "ny"]
    ]
    train, held = (
        write_jsonl(tmp_path / "train.jsonl", records[100:]),
        write_jsonl(tmp_path / "held.jsonl", records[:100]),
    )
    (tmp_path / "tune.yaml").write_text("train: {precision: float32, statistics_every: 0, log_every: 4, steps: 12}")
    usual = f"""model.init_from={guesser} data.train={train} data.validation={held} mesh.data=1 run.sample_tokens=0
        optimizer.lr=2e-3 optimizer.weight_decay=0 eval.every=0"""
    own = {
        "dpo": "model.context=107 train.batch_size=8",
        "grpo": "model.context=28 train.batch_size=32 grpo.samples=4 grpo.max_new_tokens=3 grpo.reward=exact_answer",
    }

    def make(objective, *overrides, name="run"):
        settings = f"{usual} {own[objective]} train.objective={objective} run.dir={tmp_path / name}"
        return bitnet_jax.load_config(tmp_path / "tune.yaml", [*settings.split(), *overrides])

    return make
