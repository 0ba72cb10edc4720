"""Hybrids, experts and rotations through the ordinary loop, adapters, streaming, conversion and chat."""

import json
from functools import partial

import pytest

import bitnet_jax
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import Chat
from bitnet_jax.training.startup.warm_start import resolve
from tests.architectures.kinds import EVERYTHING, overrides
from tests.streaming.test_lora import configure, losses, records  # noqa: F401
from tests.support import read_rows, tiny_overrides, train_until, untimed_rows

pytestmark = pytest.mark.slow

release = partial(pytest.param, marks=pytest.mark.release)
SETTINGS = [*overrides(EVERYTHING), "optimizer.name=muon", "optimizer.lr=0.02", "model.document_mask=true"]


@pytest.fixture(scope="module")
def train(text_file, tmp_path_factory):
    def run(*more, stop_at=None):
        settings = [*tiny_overrides(text_file, tmp_path_factory.mktemp("run") / "run"), *SETTINGS, *more]
        config = bitnet_jax.load_config("quickstart", settings)
        if stop_at:
            train_until(stop_at, config)
        return bitnet_jax.train(config)

    return run


@pytest.fixture(scope="module")
def base(train):
    return train("train.steps=60", "eval.every=30", "checkpoint.every_steps=0")


def test_a_run_learns_loads_and_reports_each_experts_load(base):
    rows = [row for row in read_rows(base.run_dir) if "loss" in row]
    assert rows[-1]["loss"] < rows[0]["loss"] - 2
    assert sum(rows[-1][f"metrics/feed_forward/load/{expert}"] for expert in range(5)) == pytest.approx(1)
    assert 0.0099 < rows[-1]["losses/feed_forward/balance"] < 0.013  # Balanced layers give 0.01.
    assert "load, averaged over the layers" in (base.run_dir / "report.html").read_text("utf-8")
    assert bitnet_jax.load(base.run_dir).generate("the", 8, temperature=0)


def test_a_resumed_run_is_the_same_run(train):
    assert untimed_rows(train(stop_at=6).run_dir) == untimed_rows(train().run_dir)


@pytest.mark.parametrize("mesh", ["mesh.data=2 mesh.fsdp=2", release("mesh.fsdp=2 mesh.tensor=2")])
def test_a_mesh_gives_one_devices_losses(train, mesh):
    floats = "model.weights=float", "train.steps=4"
    alone, sharded = (read_rows(train(*floats, *each).run_dir) for each in ([], mesh.split()))
    for key in ("loss", "grad_norm"):
        found, expected = ([row[key] for row in rows if key in row] for rows in (sharded, alone))
        assert found == pytest.approx(expected, rel=1e-3) and found


@pytest.mark.parametrize("ternary", ["false", release("true")])
def test_adapters_learn_stream_and_merge(base, configure, records, tmp_path, ternary):  # noqa: F811
    settings = f"lora.ternary={ternary}", "train.steps=24", "train.precision=float32"
    tuned = bitnet_jax.train(configure(base.run_dir, tmp_path / "resident", *settings))
    assert tuned.val_loss < read_rows(tuned.run_dir)[0]["val_loss"] - 0.1
    streamed = bitnet_jax.train(configure(base.run_dir, tmp_path / "streamed", *settings, "streaming.tier=disk"))
    assert losses(streamed.run_dir) == losses(tuned.run_dir)
    assert {row.get("losses/feed_forward/balance", 0) for row in read_rows(tuned.run_dir)} == {0}
    further = resolve(configure(tuned.run_dir, tmp_path / "further", *settings)).config
    assert {"delta_qkv", "shared_up", "query"} < {*further.lora.targets}
    merged = bitnet_jax.export(tuned.run_dir, "gguf", tmp_path / "m.gguf", merge=True, embedding_type="F32")
    model = bitnet_jax.load(tuned.run_dir, precision="float32")
    others = (
        bitnet_jax.load(merged, precision="float32"),
        bitnet_jax.load(tuned.run_dir, "best", "float32", stream=True),
    )
    for other in others:
        assert other.evaluate(records, model.reading).loss == pytest.approx(model.evaluate(records).loss, rel=0.01)


@pytest.mark.release
def test_it_teaches_and_is_tuned_for_chat(base, tiny, tmp_path):
    assert bitnet_jax.train(tiny(f"distill.teacher={base.run_dir}", "train.steps=2")).status == "completed"
    turns = [[("user", f"hi {n}"), ("assistant", "hello")] * 2 for n in range(40)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    settings = "model.context=128 train.steps=80 train.batch_size=4 mesh.data=1 optimizer.lr=0.02 run.sample_tokens=0"
    paths = f"model.init_from={base.run_dir}", f"data.train={tmp_path}/chats.jsonl", f"run.dir={tmp_path}/chat"
    tuned = bitnet_jax.train(bitnet_jax.load_config("quickstart", [*settings.split(), *paths]))
    chat = Chat(bitnet_jax.load(tuned.run_dir))
    assert ["".join(chat.reply(f"hi {n}", temperature=0)) for n in (3, 4)] == ["hello"] * 2


@pytest.mark.parametrize(
    "options", [{"minutes": 0, "hadamard": 32}, release({"minutes": 0.2})], ids=["rotated", "general"]
)
def test_a_float_model_converts(train, text_file, tmp_path, options):
    floats = "model.weights=float", "model.rotation=null", "eval.every=0", "checkpoint.every_steps=0"
    source = train(*floats, "train.steps=100").run_dir
    result = bitnet_jax.convert(source, text_file, tmp_path / "m.gguf", tokens=2048, steps=10, **options)
    config = open_model(result.path).config
    assert (config.weights, config.rotation, config.experts) == ("ternary", options.get("hadamard"), 5)
    before, after = (bitnet_jax.load(each).evaluate(text_file).loss for each in (source, result.path))
    assert after < before + 0.3
