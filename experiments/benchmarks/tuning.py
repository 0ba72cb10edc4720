"""The ablation behind the default learning rates for tuning: each job at multiples of its default, judged by answers.

    python -m experiments.benchmarks.tuning toy train.steps=200 --jobs dpo grpo --factors 0.3 1 3 10
    python -m experiments.benchmarks.tuning smollm2

It prints a line of JSON for each run, about the last checkpoint: the best one would hide a rate that ruins the model.
"""

import argparse
import dataclasses
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import bitnet_jax
from bitnet_jax.config import override
from bitnet_jax.reporting.history import read_rows
from bitnet_jax.system.storage import Location
from bitnet_jax.training.startup.warm_start import resolve
from experiments import facts

JOBS = ("chat", "chat-lora", "dpo", "dpo-lora", "grpo", "grpo-lora")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CAPITALS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Russia:Moscow China:Beijing Greece:Athens
    Germany:Berlin Portugal:Lisbon Austria:Vienna Ireland:Dublin Norway:Oslo Poland:Warsaw Peru:Lima Kenya:Nairobi
    Cuba:Havana Sweden:Stockholm Finland:Helsinki Hungary:Budapest Thailand:Bangkok Iran:Tehran Iraq:Baghdad
    Denmark:Copenhagen Belgium:Brussels Chile:Santiago Canada:Ottawa Australia:Canberra Vietnam:Hanoi Syria:Damascus
    England:London Scotland:Edinburgh"""
_QUIET = ("run.sample_tokens=0", "train.statistics_every=0", "eval.every=0", "checkpoint.keep=1")


class Job(NamedTuple):
    settings: list[str]
    judge: Callable[[bitnet_jax.LanguageModel], dict[str, int]]


def toy_job(name: str, folder: Path) -> Job:
    """On the quick start's model. LoRA learns 24 new facts. DPO and GRPO start from a model that refuses 20 of 60."""
    old, new = facts.made_up_facts(), facts.made_up_facts(facts.NEW_ANIMALS)
    hedged, base = old[::3], _trained(folder / "base")
    chat = [f"model.init_from={base}", "tokenizer.chat_template=chatml"]
    if name == "chat":
        data = _data(folder / name, facts.chats(old), facts.held_out_chats(old))
        return Job([*chat, *data], lambda model: {"right_of_60": len(facts.known(model, old))})
    data = _data(folder / "hedging", facts.chats(old, hedged), facts.held_out_chats(old))
    start = _trained(folder / "hedging", *chat, *data, "train.steps=400", "eval.every=0")
    if name == "chat-lora":
        data = _data(folder / name, facts.chats(new), facts.held_out_chats(new))
        return Job([f"model.init_from={start}", *data], lambda model: {"right_of_24": len(facts.known(model, new))})
    before = facts.known(bitnet_jax.load(start), old)

    def judge(model: bitnet_jax.LanguageModel) -> dict[str, int]:
        after = facts.known(model, old)
        return {"right_before": len(before), "kept": len(after & before), "gained": len(after - before)}

    data = _data(folder / name, facts.preferences(old, hedged), facts.preferences(old, hedged, is_test=True))
    rewarded = ["grpo.reward=exact_answer", "grpo.max_new_tokens=16", "model.context=48"] * name.startswith("grpo")
    return Job([f"model.init_from={start}", *data, *rewarded], judge)


def smollm2_job(name: str, folder: Path) -> Job:
    """It learns the 24 facts, or to name a capital in few words. It should still know the 16 held-out capitals."""
    pairs = [each.split(":") for each in _CAPITALS.split()]
    records = [
        {
            "prompt": f"What is the capital of {country}?",
            **dict.fromkeys(("answer", "chosen"), f"{city}."),
            "rejected": f"The capital of {country} is {city}.",
        }
        for country, city in pairs
    ]
    new, held_out = facts.made_up_facts(facts.NEW_ANIMALS), records[:16]

    def judge(model: bitnet_jax.LanguageModel) -> dict[str, int]:
        found = facts.replies(model, (record["prompt"] for record in held_out), max_new_tokens=64)
        right = [reply for reply, (_, city) in zip(found, pairs, strict=False) if reply and city in reply]
        learned = {"right_of_24": len(facts.known(model, new))} if name.startswith("chat") else {}
        return {
            "capitals_of_16": len(right),
            "mean_words": sum(len(each.split()) for each in right) // (len(right) or 1),
            **learned,
        }

    data = (facts.chats(new), facts.held_out_chats(new)) if name.startswith("chat") else (records[16:], held_out)
    sizes = ["train.steps=30", "train.batch_size=4", "model.context=128"]
    if name.startswith("grpo"):
        sizes = [
            "train.steps=20",
            "train.batch_size=8",
            "model.context=64",
            "grpo.max_new_tokens=20",
            "grpo.reward=brief",
        ]
    return Job([f"model.init_from={SMOLLM2}", *_data(folder / f"smollm2-{name}", *data), *sizes], judge)


@bitnet_jax.register_reward
def brief(answer: str, record: dict[str, Any]) -> float:
    return (record["answer"].rstrip(".") in answer) * len(record["answer"]) / max(len(answer), len(record["answer"]))


def _data(stem: Path, train: list[facts.Record], validation: list[facts.Record]) -> list[str]:
    files = {"train": train, "validation": validation}
    named = (f"data.{key}={facts.write_records(Path(f'{stem}-{key}.jsonl'), own)}" for key, own in files.items())
    return [*named, "data.validation_fraction=0"]


def _trained(folder: Path, *overrides: str) -> Path:
    bitnet_jax.train(bitnet_jax.load_config("quickstart", [f"run.dir={folder}", *overrides]))
    return folder


def measure(name: str, job: Job, factor: float, folder: Path, overrides: list[str]) -> dict[str, Any]:
    objective = name.removesuffix("-lora").replace("chat", "next_token")
    settings = [*job.settings, *_QUIET, f"train.objective={objective}", *["lora.rank=8"] * name.endswith("-lora")]
    config = bitnet_jax.load_config("quickstart", [*settings, f"run.dir={folder}", *overrides])
    chosen = dataclasses.asdict(resolve(config).config.optimizer)
    rates = {key: float(f"{factor * chosen[key]:.2g}") for key in ("lr", "adamw_lr") if chosen[key]}
    result = bitnet_jax.train(override(config, [f"optimizer.{key}={rate}" for key, rate in rates.items()]))
    first, *_, last = read_rows(Location.of(folder) / "metrics.jsonl")
    shown = ("val_loss", "val_chosen_nll")
    changes = {key: [round(first[key], 3), round(last[key], 3)] for key in shown if key in last}
    scores = job.judge(bitnet_jax.load(folder, "last"))
    return {"job": name, "factor": factor, **rates, **scores, **changes, "best_step": result.best_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("toy", "smollm2"))
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every tune")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--factors", nargs="+", type=float, default=[0.3, 1, 3, 10], help="times the default rate")
    parser.add_argument("--dir", type=Path, default=Path("runs/tuning"), help="for the data and the first models")
    arguments = parser.parse_intermixed_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    logging.getLogger("bitnet_jax").setLevel(logging.ERROR)
    for name in arguments.jobs:
        job = (toy_job if arguments.model == "toy" else smollm2_job)(name, arguments.dir)
        for factor in arguments.factors:
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                print(json.dumps(measure(name, job, factor, Path(folder), arguments.overrides)), flush=True)


if __name__ == "__main__":
    main()
