"""What can be done with a LoRA run: merge it, export it, learn from it, and tune it further."""

import shutil

import gguf
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import Chat
from bitnet_jax.lora.adapters import as_pairs
from tests.chat.styles import write_jsonl
from tests.support import as_both, read_rows, train_until


def first_loss(result):
    return read_rows(result.run_dir)[0]["val_loss"]


@pytest.fixture
def further(tune, adapted):
    run, text = adapted
    start = f"model.init_from={run.run_dir}", *as_both(text)
    return lambda *overrides, **options: tune(*start, *overrides, **options)


@pytest.mark.parametrize("format", ["hf", "hf-latent", "gguf"])
def test_a_merged_export_keeps_what_was_learned(adapted, format, tmp_path, caplog):
    run, text = adapted
    with caplog.at_level("INFO", "bitnet_jax"):
        merged = bitnet_jax.load(export(run.run_dir, format, tmp_path / "merged", merge=True), precision="float32")
    assert abs(merged.evaluate(text).loss - run.val_loss) < 0.02 * (first_loss(run) - run.val_loss)
    assert f"stored as {16 if format == 'gguf' else 32}-bit floats" in caplog.text


def test_a_gguf_adapter_holds_the_runs_matrices(adapted, tmp_path):
    path = export(adapted[0].run_dir, "gguf-adapter", tmp_path / "adapter.gguf")
    reader, pairs = gguf.GGUFReader(path), as_pairs(open_model(adapted[0].run_dir).adapters.params)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert reader.fields["adapter.lora.alpha"].contents() == 3 and len(tensors) == 2 * 2 * 7
    for side, stacked in zip("ab", pairs["down"], strict=True):
        np.testing.assert_array_equal(tensors[f"blk.1.ffn_down.weight.lora_{side}"], stacked[1].T)
    with pytest.raises(InputError, match="holds only adapters"):
        open_model(path)


def test_the_whole_model_goes_on_from_the_merged_adapters(further, adapted):
    result = bitnet_jax.train(further())
    assert first_loss(result) == pytest.approx(adapted[0].val_loss, rel=2e-3)
    assert open_model(result.run_dir).config.weights == "float"
    assert open_model(bitnet_jax.train(further("model.weights=ternary", name="b")).run_dir).config.weights == "ternary"


def test_lora_goes_on_from_the_adapters_on_the_same_base(further, adapted, finished_run):
    result = bitnet_jax.train(further("lora.rank=4"))
    assert first_loss(result) == pytest.approx(adapted[0].val_loss, rel=1e-4)
    assert open_model(result.run_dir).adapters.base.origin == str(finished_run.run_dir)
    with pytest.raises(InputError, match=r"(?s)lora\.rank: 1.*adapts key too"):
        bitnet_jax.train(further("lora.rank=1", "lora.targets=[query]", name="smaller"))


@pytest.mark.slow
def test_dpo_after_lora_has_those_adapters_as_its_reference(tune, adapted, finished_run, tmp_path):
    source = shutil.copytree(adapted[0].run_dir, tmp_path / "source")
    pairs = write_jsonl(tmp_path / "a.jsonl", ({"prompt": f"{n}", "chosen": "CAT", "rejected": "d"} for n in range(99)))
    held_out = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "x", "chosen": "CAT", "rejected": "d"}])
    settings = "train.objective=dpo", "lora.rank=2", f"data.train={pairs}", f"data.validation={held_out}"
    whole = bitnet_jax.train(tune(*settings, f"model.init_from={source}", "train.steps=8", name="whole"))
    train_until(2, config := tune(*settings, f"model.init_from={source}", "train.steps=8"))
    (tmp_path / "tune/reference.npz").unlink()
    with pytest.raises(InputError, match="isn't the reference that this run began with"):
        bitnet_jax.train(tune(*settings, f"model.init_from={finished_run.run_dir}", "train.steps=8"))
    assert bitnet_jax.train(config).weights_sha256 == whole.weights_sha256
    assert first_loss(whole) == pytest.approx(np.log(2), abs=1e-6)


def test_a_teacher_has_its_adapters(further, adapted, finished_run):
    def first_divergence(teacher, name):
        settings = f"distill.teacher={teacher}", "distill.weight=1", "train.steps=1"
        return next(
            row["loss"] for row in read_rows(bitnet_jax.train(further(*settings, name=name)).run_dir) if "loss" in row
        )

    assert first_divergence(adapted[0].run_dir, "same") < 0.01 * first_divergence(finished_run.run_dir, "base")


@pytest.mark.release
def test_lora_learns_to_stop_on_a_base_that_never_wrote_the_end_of_a_turn(tune, chatml_base, tmp_path):
    base, chats = chatml_base
    settings = f"model.init_from={base}", "lora.rank=8", *as_both(chats)
    whole = bitnet_jax.train(tune(*settings, "train.steps=60", name="whole"))
    for path in (whole.run_dir, export(whole.run_dir, "gguf", tmp_path / "merged.gguf", merge=True)):
        model = bitnet_jax.load(path, precision="float32")
        assert model.renderer.spell([model.conventions.untrained_end]) == "<|im_end|>"
        assert model.evaluate(chats).loss == pytest.approx(whole.val_loss, abs=5e-3)
        for question in ("1?", "22?", "7?"):
            conversation = Chat(model)
            assert ("".join(conversation.reply(question, 20, 0)), conversation.finish_reason) == ("fish", "end")
    train_until(4, tune(*settings, "train.steps=60"))
    assert bitnet_jax.train(tune(*settings, "train.steps=60")).weights_sha256 == whole.weights_sha256

    tuned = bitnet_jax.train(tune(settings[0], *settings[2:], "train.steps=60", name="all")).run_dir
    later = bitnet_jax.train(tune(*settings, f"model.init_from={tuned}", name="later")).run_dir
    assert open_model(later).conventions.untrained_end is None
