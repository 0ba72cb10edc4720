import random

import pytest

import bitnet_jax
from tests.chat.styles import write_jsonl
from tests.support import tiny_overrides


def numbers(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices("0123456789", k=3)) for _ in range(count)]


@pytest.fixture(scope="session")
def guesser(tmp_path_factory):
    """A ternary model that answers a number with any one of its digits."""
    folder, rng = tmp_path_factory.mktemp("guesser"), random.Random(0)
    records = ({"prompt": f"{number}=", "text": rng.choice(number)} for number in numbers(0, 3000))
    settings = """tokenizer.kind=char data.prompt_key=prompt model.context=32 train.steps=100 train.batch_size=16
        optimizer.name=muon optimizer.lr=0.02 optimizer.adamw_lr=0.005 eval.every=0 checkpoint.every_steps=0
        train.log_every=50 train.statistics_every=0"""
    overrides = tiny_overrides(write_jsonl(folder / "digits.jsonl", records), folder / "run")
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", [*overrides, *settings.split()])).run_dir


@pytest.fixture
def tuning(guesser, tmp_path):
    """Makes the config of a run that teaches it to answer with the largest digit. 100 numbers are held out."""
    rng = random.Random(0)
    records = [
        {"prompt": f"{number}=", "answer": max(number), "chosen": max(number), "rejected": rng.choice(others)}
        for number in dict.fromkeys(numbers(1, 900))
        if (others := number.replace(max(number), ""))
    ]
    train = write_jsonl(tmp_path / "train.jsonl", records[100:])
    held = write_jsonl(tmp_path / "held.jsonl", records[:100])
    (tmp_path / "tune.yaml").write_text("train: {precision: float32, statistics_every: 0, log_every: 4, steps: 12}")
    usual = f"""model.init_from={guesser} data.train={train} data.validation={held} mesh.data=1 run.sample_tokens=0
        optimizer.lr=1e-3 optimizer.weight_decay=0 eval.every=0"""
    own = {
        "dpo": "model.context=23 train.batch_size=8 dpo.beta=0.5",
        "grpo": "model.context=6 train.batch_size=32 grpo.samples=4 grpo.max_new_tokens=3 grpo.reward=exact_answer",
    }

    def make(objective, *overrides, name="run"):
        settings = f"{usual} {own[objective]} train.objective={objective} run.dir={tmp_path / name}"
        return bitnet_jax.load_config(tmp_path / "tune.yaml", [*settings.split(), *overrides])

    return make
