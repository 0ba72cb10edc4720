"""Records that are longer than the context: it grows, or they are split, or the run is refused."""

import json

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError, load_config
from bitnet_jax.backends.placement import make_mesh
from bitnet_jax.cli import run as run_command
from bitnet_jax.config import dump_config
from bitnet_jax.data.records import pieces_of
from bitnet_jax.training.runner import step_bytes
from bitnet_jax.training.startup.planning import plan_run
from bitnet_jax.training.startup.warm_start import resolve
from tests.chat.styles import write_jsonl
from tests.support import as_both, read_rows, train_until

SOURCE = "random:width=32,layers=1,heads=2,ffn=32,context={}"
RESPONSES = "data.prompt_key=prompt"


@pytest.fixture
def prepared(tmp_path, capsys):
    """The report of `prepare` on these records, for a model of this context."""

    def prepare(records, longest, *overrides):
        file = write_jsonl(tmp_path / "records.jsonl", records)
        settings = f"model.init_from={SOURCE.format(longest)}", f"data.train={file}", "data.validation=[]"
        words = ["prepare", "--config", "quickstart", "--json", "--show", "40", "data.validation_fraction=0"]
        status = run_command([*words, f"run.dir={tmp_path}/run", "mesh.data=1", *settings, *overrides])
        printed = capsys.readouterr()
        return json.loads(printed.out) if status == 0 else printed.err

    return prepare


def test_pieces_score_each_target_once_with_as_much_of_its_prompt_as_fits():
    rng = np.random.default_rng(0)
    for _ in range(500):
        capacity, runs = int(rng.integers(3, 70)), rng.integers(1, rng.integers(2, 120), 2 * rng.integers(1, 4) + 1)
        is_scored = np.repeat(np.arange(len(runs)) % 2 > 0, runs)
        pieces = [*pieces_of(is_scored, capacity)]
        targets = [at for piece in pieces for at in range(piece.first_target, piece.stop) if is_scored[at]]
        assert targets == np.flatnonzero(is_scored).tolist()
        for piece in pieces:
            assert 0 <= piece.prompt_start < piece.prompt_stop <= piece.overlap_start <= piece.first_target
            assert piece.length <= capacity and is_scored[piece.prompt_stop : piece.first_target + 1].all()
            assert not is_scored[piece.prompt_stop - 1]
            assert piece.overlap_start < piece.first_target or piece.first_target == piece.prompt_stop
            assert piece.prompt_start == 0 or (
                piece.length == capacity and piece.prompt_stop - piece.prompt_start >= capacity // 2
            )


def test_every_piece_of_a_long_response_has_the_question(prepared):
    answer = "".join(map(chr, range(40, 127)))
    report = prepared([{"prompt": "Why? ", "text": answer}], 32, RESPONSES)
    rows = {row["text"]: row["scored_text"] for row in report["train_rows"]}
    assert len(rows) > 3 and all(text.startswith("Why? ") for text in rows)
    assert "".join(sorted(rows.values(), key=(whole := f"{answer}<|endoftext|>").index)) == whole
    assert (report["context"], report["train_tokens"], report["scored_train_tokens"]) == (32, 93, 88)


@pytest.mark.parametrize(
    ("longest", "overrides", "expected"),
    [(4096, [], 384), (200, [], 200), (4096, ["model.context=64"], 64), (4096, ["data.long_records=drop"], 128)],
)
def test_an_unset_context_grows_as_far_as_the_model_allows(prepared, longest, overrides, expected):
    report = prepared([{"prompt": "a", "text": "b" * size} for size in (10, 300)], longest, RESPONSES, *overrides)
    assert report["context"] == expected
    assert report["scored_train_tokens"] == (11 if "data.long_records=drop" in overrides else 312)


def test_it_grows_only_as_far_as_memory_allows(tune, tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "text": "b" * 1000}])
    start = resolve(tune(f"model.init_from={SOURCE.format(4096)}", *as_both(file), RESPONSES))
    mesh = make_mesh(start.config, jax.devices())
    plan, *_ = plan_run(start, mesh)
    assert plan.config.model.context == 1024
    limit = step_bytes(plan)
    monkeypatch.setattr("bitnet_jax.training.startup.context.memory_limit", lambda *_, **__: limit)
    assert plan_run(start, mesh)[0].config.model.context == 512


def test_dpo_is_refused_if_over_a_tenth_of_the_pairs_are_too_long(prepared):
    def pairs(long):
        return [{"prompt": f"{n:02}", "chosen": "b" * (40 if n < long else 1), "rejected": "c"} for n in range(20)]

    report = prepared(pairs(2), 32, "train.objective=dpo")
    assert (report["records_over_context"], report["train_tokens"]) == (2, 18 * 8)
    assert "3 of 20 pairs" in (error := prepared(pairs(3), 32, "train.objective=dpo")) and "model.context=46" in error
    assert prepared(pairs(3), 32, "train.objective=dpo", "model.context=46")["records_over_context"] == 0
    assert prepared(pairs(3), 32, "train.objective=dpo", "data.long_records=drop")["records_over_context"] == 3


def test_grpos_unset_answer_length_takes_the_room_that_is_left(prepared):
    records, grpo = [{"prompt": "a" * 20, "answer": "b"}], ("train.objective=grpo", "grpo.reward=exact_answer")
    assert prepared(records, 64, *grpo)["context_for_all_records"] == 64
    assert "model.context=147" in prepared(records, 64, *grpo, "grpo.max_new_tokens=128")


def test_validation_and_eval_score_every_response_token(tune, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", ({"prompt": "the " * n, "text": "cat " * (9 - n)} for n in range(1, 9)))
    settings = *as_both(file), RESPONSES
    result = bitnet_jax.train(tune(*settings))
    score = bitnet_jax.load(result.run_dir, "last", "float32").evaluate(file)
    assert read_rows(result.run_dir)[-1]["val_tokens"] == score.tokens == 4 * 36 + 8
    assert score.loss == pytest.approx(result.val_loss, rel=2e-3)
    with pytest.raises(InputError, match=r"data\.long_records"):
        bitnet_jax.train(tune(*settings, "data.long_records=drop"))


@pytest.mark.slow
def test_a_run_from_scratch_resumes_with_the_context_that_it_grew_to(tiny, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", ({"prompt": f"{n}", "text": "a" * 7 * n} for n in range(1, 30)))
    text = dump_config(tiny(f"data.train={file}", RESPONSES, "train.steps=6")).replace("  context: 16\n", "")
    (tmp_path / "unset.yaml").write_text(f"extends: quickstart\n{text}")
    train_until(2, config := load_config(tmp_path / "unset.yaml"))
    assert config.model.context == 128 and bitnet_jax.train(config).step == 6
    assert bitnet_jax.load(config.run.dir).config.context == 256
