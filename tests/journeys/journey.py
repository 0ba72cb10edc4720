"""The steps that a user takes, on a model small enough for CI. No tune is given a learning rate or a context."""

import random
from pathlib import Path

import bitnet_jax
from experiments import facts

OLD, NEW = facts.made_up_facts(), facts.made_up_facts(facts.NEW_ANIMALS)
HEDGED = OLD[::3]
_ANIMALS = f"{facts.ANIMALS} {facts.NEW_ANIMALS}".split()
_FOODS = ["fish", "seeds", "grass", "worms", "berries", "bread"]
DIETS = {f"The {animal} eats": f" {random.Random(animal).choice(_FOODS)}." for animal in _ANIMALS}
_USUAL = "mesh.data=1 train.batch_size=8 train.statistics_every=0 run.sample_tokens=0 eval.every=0 train.log_every=100"


def train(folder, *settings, data=None, held_out=None):
    folder = Path(folder)
    files = {"train": data, "validation": held_out}
    named = [
        f"data.{key}={facts.write_records(Path(f'{folder}-{key}.jsonl'), own)}" for key, own in files.items() if own
    ]
    named += ["data.validation_fraction=0"] * bool(held_out)
    words = " ".join([_USUAL, *settings]).split()
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", [*words, *named, f"run.dir={folder}"]))


def pretrain(folder, *settings):
    """On what each animal eats, and on the words of the facts in no order."""
    rng = random.Random(0)
    words = " ".join(text for fact in OLD + NEW for text in (*fact.questions, fact.answer, facts.REFUSAL)).split()

    def line():
        return "".join(rng.choice([*DIETS.items()])) + " " + " ".join(rng.choices([*words, "user", "assistant"], k=3))

    documents = [{"text": "\n".join(line() for _ in range(4))} for _ in range(1000)]
    shape = "model.width=128 model.ffn=256 model.context=96 tokenizer.vocab_size=512 train.steps=150"
    return train(folder, shape, *settings, data=documents)


def tune_on_chats(folder, start, *settings, hedged=()):
    settings = f"model.init_from={start} tokenizer.chat_template=chatml train.steps=250", *settings
    return train(folder, *settings, data=facts.chats(OLD, hedged), held_out=facts.held_out_chats(OLD))


def teach_new_facts(folder, start, *settings):
    settings = f"model.init_from={start} lora.rank=8 train.steps=150", *settings
    return train(folder, *settings, data=facts.chats(NEW), held_out=facts.held_out_chats(NEW))


def tune_on_preferences(folder, start, objective, *settings):
    own = "train.batch_size=32 grpo.reward=exact_answer" if objective == "grpo" else ""
    settings = f"model.init_from={start} train.objective={objective} train.steps=100 {own}", *settings
    return train(folder, *settings, data=facts.preferences(OLD, HEDGED), held_out=facts.preferences(OLD, HEDGED, True))


def known(model, which=OLD, checkpoint="best"):
    return facts.known(bitnet_jax.load(getattr(model, "run_dir", model), checkpoint), which)
