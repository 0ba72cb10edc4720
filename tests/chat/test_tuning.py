import random

import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import Chat
from tests import reference
from tests.chat.styles import chat, write_jsonl
from tests.support import read_rows, train_until, untimed_rows

pytestmark = pytest.mark.slow


def dialogs(seed, count):
    rng = random.Random(seed)
    return [
        chat(*("".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(rng.choice([2, 4]))))
        for _ in range(count)
    ]


def loss_alone(model, contents):
    nats = []
    for ids, weights, _ in map(model.renderer.render, contents):
        each = reference.log_softmax(model.logits(ids[:-1]))[np.arange(len(ids) - 1), ids[1:]]
        nats += [*-each[np.array(weights[1:]) > 0]]
    return np.mean(nats)


@pytest.fixture
def on_dialogs(tiny, tmp_path):
    train, held = (
        write_jsonl(tmp_path / f"{seed}.jsonl", ({"messages": each} for each in dialogs(seed, 30))) for seed in (0, 1)
    )
    usual = f"data.train={train} data.validation={held} model.context=96 optimizer.lr=0.02 eval.every=0"
    return lambda *overrides, **options: tiny(*usual.split(), *overrides, **options)


def test_records_score_as_they_do_alone_and_a_run_resumes_exactly(on_dialogs, tmp_path):
    """`plain` has the end of text between its turns, where model.document_mask mustn't hide the earlier ones."""
    settings = "model.weights=float", "model.document_mask=true"
    whole = bitnet_jax.train(on_dialogs(*settings, name="whole"))
    model = bitnet_jax.load(whole.run_dir, precision="float32")
    alone = loss_alone(model, dialogs(1, 30))
    assert whole.val_loss == pytest.approx(alone, rel=1e-4)
    assert model.evaluate([tmp_path / "1.jsonl"]).loss == pytest.approx(alone, rel=1e-4)
    train_until(4, on_dialogs(*settings))
    resumed = bitnet_jax.train(on_dialogs(*settings))
    assert resumed.weights_sha256 == whole.weights_sha256 and untimed_rows(resumed.run_dir) == untimed_rows(
        whole.run_dir
    )


def test_a_template_grows_a_trained_model_and_every_export_carries_it(on_dialogs, finished_run, tmp_path):
    start = f"model.init_from={finished_run.run_dir}", "tokenizer.chat_template=chatml"
    result = bitnet_jax.train(
        on_dialogs(
            *start,
            "optimizer.lr=1e-9",
            "train.steps=2",
            "optimizer.warmup_steps=0",
            "run.sample_tokens=2",
            "run.sample_prompt=a",
        )
    )
    assert result.sample.startswith("<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n")
    old, new = (open_model(each.run_dir).table("embedding", slice(None)) for each in (finished_run, result))
    np.testing.assert_allclose(new, [*old, old.mean(0), old.mean(0)], atol=1e-6)
    model = bitnet_jax.load(result.run_dir, precision="float32")
    assert result.val_loss == pytest.approx(loss_alone(model, dialogs(1, 30)), rel=2e-3)
    assert Chat(model).encode(chat("a")) == [257, *b"user\na", 258, 10, 257, *b"assistant\n"]
    for format, name in (("hf", "hf"), ("gguf", "model.gguf")):
        copy = open_model(export(result.run_dir, format, tmp_path / name))
        assert copy.conventions == model.conventions and copy.conventions.stop_ids == {258}
    with pytest.raises(InputError, match=r"LoRA can't learn new ones.*plain"):
        bitnet_jax.train(on_dialogs(*start, "lora.rank=2", name="lora"))


def test_adapters_keep_records_apart_and_their_export_has_the_template(on_dialogs, finished_run, tmp_path):
    result = bitnet_jax.train(on_dialogs(f"model.init_from={finished_run.run_dir}", "lora.rank=2", "train.steps=4"))
    model = bitnet_jax.load(export(result.run_dir, "peft", tmp_path / "peft"), precision="float32")
    assert (tmp_path / "peft/chat_template.jinja").read_text() == model.conventions.chat_template
    assert read_rows(result.run_dir)[-1]["val_loss"] == pytest.approx(loss_alone(model, dialogs(1, 30)), rel=2e-3)
