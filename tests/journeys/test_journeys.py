"""Each kind of tuning, from a run and from its GGUF export, judged by the answers. With -s it prints the counts."""

import math

import pytest

import bitnet_jax
from tests.journeys import journey
from tests.journeys.journey import DIETS, HEDGED, NEW, known
from tests.support import some_for_release

pytestmark = pytest.mark.slow

TERNARY_LORA = "lora.rank=8", "lora.ternary=true"


def starts(result):
    return {"run": result.run_dir, "gguf": bitnet_jax.export(result.run_dir, "gguf", f"{result.run_dir}.gguf")}


@pytest.mark.parametrize("seed", some_for_release(range(3), 1, 2))
def test_each_step_gains_what_it_should(seed, tmp_path):
    seeded = f"run.seed={seed}"

    def from_both(name, source, tune, *settings, **options):
        return {
            kind: tune(tmp_path / f"{name}-{kind}", start, *settings, seeded, **options)
            for kind, start in source.items()
        }

    def check(name, gains, least):
        print(f"\nSeed {seed}, {name}: {gains}")
        assert min(gains.values()) >= least and gains["gguf"] >= 0.8 * gains["run"], (name, gains)

    base = starts(journey.pretrain(tmp_path / "base", seeded))
    written = {kind: bitnet_jax.load(start).generate_batch([*DIETS], 4, 0) for kind, start in base.items()}
    check("diets of 28", {kind: sum(map(str.startswith, own, DIETS.values())) for kind, own in written.items()}, 27)

    chats = from_both("chat", base, journey.tune_on_chats, hedged=HEDGED)
    sure = [fact for fact in journey.OLD if fact not in HEDGED]
    check("chat, of 40", {kind: len(known(result, sure)) for kind, result in chats.items()}, 38)

    chat, before = starts(chats["run"]), known(chats["run"])
    assert len(known(chats["run"], NEW)) <= 6 and len(before) <= 45  # Some guesses are right.
    adapted = from_both("lora", chat, journey.teach_new_facts)
    check("LoRA, of 24", {kind: len(known(result, NEW)) for kind, result in adapted.items()}, 22)

    for objective in ("dpo", "grpo"):
        results = from_both(objective, chat, journey.tune_on_preferences, objective)
        # The last checkpoint, as the best would hide a learning rate that ruins the model.
        after = {kind: known(result, checkpoint="last") for kind, result in results.items()}
        check(
            f"{objective}, kept of {len(before)}",
            {kind: len(own & before) for kind, own in after.items()},
            0.95 * len(before),
        )
        check(f"{objective}, gained", {kind: len(own - before) for kind, own in after.items()}, 12)
        assert all(result.best_step == result.step for result in results.values())
        if objective == "dpo":
            check("dpo, fall of the loss", {kind: math.log(2) - each.val_loss for kind, each in results.items()}, 0.05)

    tuned = {
        objective: journey.tune_on_preferences(tmp_path / objective, chat["gguf"], objective, seeded, *TERNARY_LORA)
        for objective in ("dpo", "grpo")
    }
    after = {objective: known(result, checkpoint="last") for objective, result in tuned.items()}
    counts = {objective: (len(own & before), len(own - before)) for objective, own in after.items()}
    print(f"\nSeed {seed}, lora.ternary, kept of {len(before)} and gained: {counts}")
    assert all(kept >= 0.95 * len(before) and gained >= 12 for kept, gained in counts.values())
