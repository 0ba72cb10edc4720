"""The default conversion: the model's own text, the rotation, distillation and the report."""

# ruff: noqa: F811  (imported fixtures)

import dataclasses
import itertools
import json

import gguf
import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import cli
from bitnet_jax.config import Config, ModelConfig
from bitnet_jax.conversion import distilling, general, layerwise, widening
from bitnet_jax.conversion.own_text import OwnText, before_repeat, recited
from bitnet_jax.conversion.report import Reply
from bitnet_jax.conversion.rotation import rotated
from bitnet_jax.conversion.teacher import CachedKl, Teacher, write_rows
from bitnet_jax.core.objectives import Batch, Head
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.weights.stored import Projection
from tests.conversion.test_convert import divergence, float_run, plainly_rounded  # noqa: F401
from tests.formats.models import random_model
from tests.support import sample_text

SMALL = "--tokens 2048 --steps 10"


def loaded(stored):
    return pack_model(stored, jax.devices()[0], "float32")


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(general, "USUAL_TAUGHT_TOKENS", 12_288)
    monkeypatch.setattr(general, "_PART_TOKENS", 4096)


@pytest.mark.parametrize("settings", [{}, {"tie_head": False, "qk_norm": True}])
def test_a_rotation_changes_no_logit(settings):
    source, ids = random_model(weights="float", sub_norms=False, **settings), [5, 80, 7, 200]
    turned = rotated(source, seed=0)
    assert np.abs(turned.projection(0, "up").latent - source.projection(0, "up").latent).mean() > 0.01
    np.testing.assert_allclose(loaded(turned).logits(ids), loaded(source).logits(ids), atol=2e-4)


def test_the_cached_loss_and_its_gradient_are_the_kl_over_the_whole_vocabulary():
    source, rng = random_model(weights="float"), np.random.default_rng(0)
    teacher, head = loaded(source), source.table("embedding", slice(None))
    text = Batch(rng.integers(1, 200, (1, 9)), np.float32(rng.integers(0, 3, (1, 9))), np.array([[0] * 5 + [5] * 4]))
    taught = write_rows(Teacher(teacher, head), [recited(text, 0)], 8, rng)
    jax.tree.map(np.testing.assert_array_equal, taught.text, text)

    wanted = log_softmax(np.concatenate([teacher.logits(text.tokens[0, own]) for own in (slice(5), slice(5, 8))]))
    hidden, weights = np.float32(rng.normal(size=(8, head.shape[1]))), text.loss_weights[0, 1:, None]
    found = log_softmax(hidden @ head.T)
    loss, gradient = jax.value_and_grad(
        lambda x: CachedKl(Config()).loss(x, Head(jax.numpy.asarray(head), lambda x, table: x @ table.T), taught)[0]
    )(hidden[None])
    assert loss == pytest.approx((weights * np.exp(wanted) * (wanted - found)).sum(), rel=2e-3)
    np.testing.assert_allclose(gradient[0], weights * (np.exp(found) - np.exp(wanted)) @ head, atol=2e-3)


def test_a_chat_model_is_asked_in_its_template_and_the_end_of_its_turn_weighs_more(tiny):
    settings = "model.weights=float tokenizer.kind=bpe tokenizer.vocab_size=320 tokenizer.chat_template=chatml"
    model = bitnet_jax.load(bitnet_jax.train(tiny(*settings.split(), "train.steps=1")).run_dir)
    end, letter = model.renderer.special_tokens["<|im_end|>"], model.tokenizer.encode("a")[0]
    model = dataclasses.replace(model, conventions=dataclasses.replace(model.conventions, stop_ids=frozenset({end})))
    script = OwnText(model).script(np.random.default_rng(0))
    tokens = [next(script)] + [script.send(sample) for sample in itertools.islice(itertools.cycle([letter, end]), 3000)]
    text = "".join("\0" * each.opens_document + model.renderer.spell([each.id]) for each in tokens)
    chats = [each for each in text.split("\0")[:-1] if each.startswith("<|im_start|>user\n")]
    turns = [each.count("<|im_end|>\n<|im_start|>assistant\n") for each in chats]
    assert set(turns) == {1, 2, 3} and len(chats) < text.count("\0") / 2
    assert all(
        each.count("<|im_end|>\n<|im_start|>user\n") == count - 1 for each, count in zip(chats, turns, strict=True)
    )
    assert {each.id for each in tokens if each.loss_weight > 1} == {end}
    assert not any(each.loss_weight for each in tokens if each.opens_document)


@pytest.mark.slow
def test_with_no_text_it_distils_resumes_exactly_and_reports_what_it_wrote(
    float_run, small, tmp_path, monkeypatch, capsys
):
    def convert(name, *flags):
        status = cli.run([*f"convert {float_run} --output {tmp_path / name} {SMALL} --json".split(), *flags])
        return status, capsys.readouterr()

    status, printed = convert("whole")
    summary, source, model = json.loads(printed.out), bitnet_jax.load(float_run), bitnet_jax.load(tmp_path / "whole")
    fitted = float(printed.err.partition("have a held-out loss of ")[2].partition(",")[0])
    assert status == 0 and summary["loss_after"] < fitted and not model.config.tie_head
    assert (
        divergence(source, model) < divergence(source, plainly_rounded(open_model(float_run), tmp_path / "plain")) / 10
    )
    exported = gguf.GGUFReader(bitnet_jax.export(tmp_path / "whole", "gguf", tmp_path / "whole.gguf"))
    assert {each.tensor_type.name for each in exported.tensors if each.name.startswith("blk.")} == {"Q4_0", "F32"}
    wide = open_model(tmp_path / "whole").projection(0, model.config.float_projections[0]).latent
    assert 3 < len(np.unique(wide[:, 0])) <= 15
    ids = model.tokenizer.encode("DUKE:\nWho knocks so late, and will not give")[: model.config.context]
    logprob = model.score([(ids[:1], ids[1:])])[0].logprob
    assert summary["texts"]["play"]["loss_after"] == pytest.approx(-logprob / (len(ids) - 1), abs=0.01)

    def stopping(function, call):
        calls = itertools.count(1)

        def run(*arguments):
            if next(calls) == call:
                raise KeyboardInterrupt
            return function(*arguments)

        return run

    monkeypatch.setattr(distilling, "_SECONDS_BETWEEN_SAVES", 0)
    for module, name, call in ((general, "write_rows", 2), (layerwise, "fit_block", 2), (distilling, "_updated", 5)):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, stopping(getattr(module, name), call))
            assert convert("stopped")[0] == 130
    status, printed = convert("stopped", "--minutes", "3")
    assert status == 2 and "differs in its minutes" in printed.err
    status, printed = convert("stopped")
    assert status == 0 and "goes on from step 4" in printed.err and "Writing" not in printed.err
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "stopped")}) == 1


@pytest.mark.slow
def test_a_users_text_is_every_other_row_and_minutes_size_the_stages(
    float_run, text_file, small, tmp_path, monkeypatch
):
    """Writing takes a second for each 400 tokens of this clock, and a step 2 s."""
    now, seen = [0.0], {}

    def write(teacher, scripts, context, rng):
        now[0] += len(scripts) * context / 400
        seen["writing"] = seen.get("writing", 0) + len(scripts) * context / 400 * (context > 4)  # Less the timing.
        seen["rows"] = write_rows(teacher, scripts, context, rng)
        return seen["rows"]

    monkeypatch.setattr(general, "write_rows", write)
    monkeypatch.setattr(general, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(distilling.Distillation, "seconds_per_step", lambda _: 2.0)
    monkeypatch.setattr(
        distilling.Distillation, "run", lambda self, steps, *_: seen.update(steps=steps) or self._fitted
    )
    result = bitnet_jax.convert(
        float_run, text_file, tmp_path / "model.gguf", minutes=2, rotate=False, widen=False, steps=0
    )
    assert seen["writing"] == pytest.approx(0.25 * 120, rel=0.05)
    assert now[0] + 2 * seen["steps"] == pytest.approx(120, rel=0.06)
    model = bitnet_jax.load(result.path)
    texts = [model.tokenizer.decode(row[1:].tolist()) for row in seen["rows"].tokens]
    is_given = np.array([each in sample_text(seed=0) for each in texts])
    assert not model.config.float_projections
    assert model.config.tie_head and max(is_given[::2].mean(), is_given[1::2].mean()) > 0.95 > is_given.mean()


def test_the_wide_projections_keep_smollm2s_blocks_within_2_6_bits():
    config = ModelConfig(width=576, heads=9, kv_heads=3, ffn=1536, scale_group=64)
    pairs = {each for each in widening.affordable(config) if len(each) > 1}
    assert pairs == {("query", "key"), ("query", "value"), ("key", "value"), ("key", "output"), ("value", "output")}
    assert widening.affordable(dataclasses.replace(config, scale_group=16)) == [()]


@pytest.mark.slow
@pytest.mark.parametrize("sensitive", ["value", "output"])
def test_four_bits_go_to_the_projection_that_rounding_hurts(sensitive):
    """The other one is ternary already, and the rest do nothing."""
    source, rng = random_model(weights="float", sub_norms=False), np.random.default_rng(0)

    def projection(layer, name):
        w = source.projection(layer, name).latent
        return Projection(3 * w if name == sensitive else np.sign(w) / 4 * (name in ("value", "output")), None)

    tokens = rng.integers(1, 200, (5, 64, 17))
    held_out, *fitted = (Batch(each, np.ones(each.shape, "f4"), np.zeros_like(each)) for each in tokens)
    stored = dataclasses.replace(source, projection=projection)
    chosen = widening.choose_wide(
        stored, layerwise.ternary_config(stored, 32), layerwise.Calibration(fitted, [held_out])
    )
    assert sensitive in chosen and not {"value", "output"} <= set(chosen)


def test_a_draft_stops_before_its_end_or_the_second_use_of_a_trigram():
    assert before_repeat([1, 2, 3, 4, 2, 3, 5, 2, 3, 4, 6], {9}) == [1, 2, 3, 4, 2, 3, 5, 2, 3]
    assert before_repeat([1, 1, 9, 2], {9}) == before_repeat([1, 1], {9}) == [1, 1]


@pytest.mark.parametrize(("loudest", "weights"), [(1, "ternary"), (300, "float")])
def test_the_teacher_stays_float_where_int8_would_change_it(loudest, weights):
    source = random_model(weights="float")

    def loud(name):
        return np.float32(
            [loudest if name in ("attention_norm", "ffn_norm", "query", "key", "value", "gate", "up") else 1] + [1] * 31
        )

    def gain(layer, name):
        own = source.gain(layer, name)
        return own * loud(name) if len(own) == 32 else own

    def projection(layer, name):
        own = source.projection(layer, name).latent
        return Projection(own / loud(name)[:, None] if len(own) == 32 else own, None)

    assert Teacher.of(dataclasses.replace(source, gain=gain, projection=projection)).model.config.weights == weights


@pytest.mark.slow
def test_the_finish_corrects_the_students_own_answers_and_resumes_exactly(tiny, small, tmp_path, monkeypatch):
    settings = "model.weights=float tokenizer.kind=bpe tokenizer.vocab_size=320 tokenizer.chat_template=chatml"
    run = bitnet_jax.train(tiny(*settings.split(), "model.context=128", "train.steps=40")).run_dir
    drafted, taken, draft, step = [], [], OwnText.drafts, distilling.Distillation._step
    monkeypatch.setattr(OwnText, "drafts", lambda *each: drafted.extend(found := draft(*each)) or found)

    def noting(self, state, batch, rate):
        taken.append(batch.tokens.tolist())
        if len(taken) == 18 + 17:
            raise KeyboardInterrupt
        return step(self, state, batch, rate)

    monkeypatch.setattr(distilling.Distillation, "_step", noting)
    for name, status in (("whole", 0), ("stopped", 130), ("stopped", 0)):
        assert cli.run(f"convert {run} --output {tmp_path / name} --tokens 1024 --steps 0".split()) == status
    on_policy = [all(any(row[: len(each)] == each for each in drafted) for row in rows) for rows in taken[:18]]
    assert on_policy == [False] * 14 + [True, False] * 2 and taken[-4:] == taken[14:18]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "stopped")}) == 1


def test_a_reply_loops_if_its_phrases_recur():
    assert Reply("it is a cat and " * 4, False).loops
    assert not any(Reply(text, True).loops for text in ("", "Paris.", "It is a cat, and it is a good cat too."))
