import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import bitnet_jax
from bitnet_jax import InputError, cli
from bitnet_jax.errors import LayerReadError
from bitnet_jax.formats.opening import open_model
from bitnet_jax.training.doctor import examine_config
from tests.formats.models import edit_json, random_model
from tests.streaming.adapted import BASE
from tests.support import read_rows, read_summary, sample_text, snapshot, tiny_overrides, untimed_rows
from tests.training.test_resume import interrupt_at


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "records.jsonl"
    lines = sample_text(seed=1).splitlines()
    path.write_text("".join(json.dumps({"q": f"{line} {n}", "a": line[::-1]}) + "\n" for n, line in enumerate(lines)))
    return path


@pytest.fixture(scope="module")
def configure(records):
    def make(base, folder, *overrides):
        settings = """lora.rank=4 model.context=64 data.prompt_key=q data.text_key=a train.steps=12 train.batch_size=4
            train.accumulate=2 train.log_every=1 eval.every=6 mesh.data=1 run.sample_tokens=0 optimizer.name=adamw"""
        paths = [f"model.init_from={base}", f"data.train={records}", f"run.dir={folder}"]
        return bitnet_jax.load_config("quickstart", [*settings.split(), *paths, *overrides])

    return make


@pytest.fixture(scope="module")
def trained(text_file, tmp_path_factory):
    """A base whose head is sharp enough for adapters to steer."""
    settings = [*tiny_overrides(text_file, tmp_path_factory.mktemp("base") / "run"), "optimizer.lr=0.02"]
    longer = "train.steps=60", "eval.every=0", "checkpoint.every_steps=0"
    return bitnet_jax.train(bitnet_jax.load_config("quickstart", [*settings, *longer])).run_dir


@pytest.fixture(scope="module")
def tuned(configure, trained, tmp_path_factory):
    """Fifty steps on the trained tiny model, with its base resident."""
    folder = tmp_path_factory.mktemp("tuned") / "run"
    return bitnet_jax.train(configure(trained, folder, "train.steps=50", "run.sample_tokens=5"))


def losses(run_dir):
    return [(row["step"], row.get("loss"), row.get("grad_norm"), row.get("val_loss")) for row in read_rows(run_dir)]


@pytest.mark.release
@pytest.mark.parametrize(
    "streaming",
    [
        "tier=host buffers=1",
        pytest.param("tier=disk buffers=2", marks=pytest.mark.release),
        "tier=disk folders=[{0}/a,{0}/b]",
        pytest.param("tier=host buffers=5", marks=pytest.mark.release),
        pytest.param("tier=disk buffers=1 io=buffered verify=always", marks=pytest.mark.slow),
    ],
)
def test_fifty_streamed_steps_are_the_resident_ones(configure, trained, tuned, tmp_path, streaming):
    settings = [f"streaming.{setting}".format(tmp_path) for setting in streaming.split()]
    result = bitnet_jax.train(configure(trained, tmp_path / "run", "train.steps=50", *settings))
    assert losses(result.run_dir) == losses(tuned.run_dir) and result.weights_sha256 == tuned.weights_sha256
    first = read_rows(result.run_dir)[1]
    assert first["weight_bytes_read"] > 0 == read_rows(tuned.run_dir)[1]["weight_bytes_read"]
    assert 0 < first["weight_wait_time_ms"] < first["step_time_ms"]


@pytest.mark.core
def test_adapters_learn_and_load_applies_them(trained, tuned, records, configure, tmp_path):
    model = bitnet_jax.load(tuned.run_dir, precision="float32")
    before = bitnet_jax.load(trained, precision="float32").evaluate(records, model.reading)
    after = model.evaluate(records)
    assert after.loss < before.loss - 0.3 and tuned.sample is not None
    responses = [json.loads(line)["a"].encode() for line in records.read_text().splitlines()]
    assert after.text_bytes == sum(map(len, responses))
    assert tuned.parameters == 2 * 4 * (64 + 48 + 48 + 64 + 3 * 96)

    shutil.copy(records, tmp_path / "held.jsonl")
    held = bitnet_jax.train(configure(trained, tmp_path / "run", f"data.validation={tmp_path}/held.jsonl"))
    scored = bitnet_jax.load(held.run_dir, "last", "float32").evaluate(records)
    assert held.val_loss == pytest.approx(scored.loss, rel=1e-3)


def test_batches_of_nothing_but_prompts_do_not_lower_the_logged_loss(configure, tmp_path, capsys):
    path, run = tmp_path / "long.jsonl", tmp_path / "run"
    path.write_text("".join(json.dumps({"q": f"{n} " * 80, "a": "yes", "none": ""}) + "\n" for n in range(60)))
    with pytest.raises(InputError, match="only prompts"):
        bitnet_jax.train(configure(BASE, run, f"data.train={path}", "data.text_key=none"))
    settings = "train.log_every=12", "optimizer.lr=1e-9", "data.long_records=drop"  # It cuts them anywhere.
    result = bitnet_jax.train(configure(BASE, run, f"data.train={path}", *settings))
    assert "nothing but prompts" in capsys.readouterr().err
    assert [row["loss"] for row in read_rows(run) if "loss" in row] == pytest.approx([result.val_loss], rel=0.05)


@pytest.mark.slow
def test_a_resume_is_exact_and_may_change_the_tier(configure, tmp_path):
    settings = "model.dropout=0.1", "train.log_every=3", "optimizer.name=muon", "lora.targets=[value,down]"
    whole = bitnet_jax.train(configure(BASE, tmp_path / "whole", *settings, "streaming.tier=host"))
    for step, tier in ((3, "disk"), (9, "host")):
        with pytest.raises(KeyboardInterrupt):
            bitnet_jax.train(configure(BASE, tmp_path / "run", *settings, f"streaming.tier={tier}"), interrupt_at(step))
    pieced = bitnet_jax.train(configure(BASE, tmp_path / "run", *settings, "streaming.tier=disk"))
    assert read_summary(pieced.run_dir) == read_summary(whole.run_dir)
    assert untimed_rows(pieced.run_dir) == untimed_rows(whole.run_dir)


@pytest.mark.slow
def test_a_drive_that_goes_missing_loses_no_step(configure, trained, tuned, tmp_path):
    striped = "streaming.tier=disk", f"streaming.folders=[{tmp_path}/a,{tmp_path}/b]", "train.steps=50"
    config = configure(trained, tmp_path / "run", *striped)
    with pytest.raises(LayerReadError, match="is gone"):
        bitnet_jax.train(config, lambda row: row["step"] == 8 and (tmp_path / "b").rename(tmp_path / "away"))
    assert (tmp_path / "run/checkpoints" / str(read_rows(tmp_path / "run")[-1]["step"])).is_dir()
    with pytest.raises(InputError, match="A drive is missing: the run streamed"):
        bitnet_jax.train(config)
    (tmp_path / "away").rename(tmp_path / "b")
    assert bitnet_jax.train(config).weights_sha256 == tuned.weights_sha256


@pytest.mark.slow
def test_a_wrong_base_is_refused_and_a_moved_one_is_not(configure, tmp_path):
    bitnet_jax.export(BASE, "hf", tmp_path / "base")
    (tmp_path / "base/bitnet_export.json").unlink()  # As a third party's, whose tokenizer moves with it.
    run = bitnet_jax.train(configure(tmp_path / "base", tmp_path / "run", "run.export=peft")).run_dir
    expected, before = bitnet_jax.load(run).logits([1, 2, 3]), snapshot(run)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"need their base.*--base"):
        bitnet_jax.load(run)
    bitnet_jax.export(f"{BASE},seed=1", "hf", tmp_path / "base")
    (tmp_path / "base/bitnet_export.json").unlink()
    for adapters in (run, run / "exports/peft"):
        with pytest.raises(InputError, match="isn't the base"):
            bitnet_jax.load(adapters)
        np.testing.assert_array_equal(bitnet_jax.load(adapters, base=tmp_path / "moved").logits([1, 2, 3]), expected)
    with pytest.raises(InputError, match="isn't the base"):
        bitnet_jax.train(configure(tmp_path / "base", run, "train.steps=14"))
    copy = bitnet_jax.export(BASE, "hf", tmp_path / "copy")
    for options in ({"format": "peft"}, {"format": "hf", "merge": True}):
        with pytest.raises(InputError, match="holds the adapters' base"):
            bitnet_jax.export(run, output=copy, base=copy, **options)
    assert snapshot(run) == before
    assert bitnet_jax.train(configure(tmp_path / "moved", run, "train.steps=14")).step == 14


def test_adapters_are_never_merged_or_dropped_in_silence(tuned, tmp_path, capsys):
    command = ["export", str(tuned.run_dir), "--format", "hf", "--output", str(tmp_path / "hf")]
    assert cli.run(command) == 2 and "--merge" in capsys.readouterr().err and not (tmp_path / "hf").exists()
    assert cli.run([*command, "--merge"]) == 0 and "as 32-bit floats" in capsys.readouterr().err
    source = open_model(tuned.run_dir)
    a, b = (source.adapters.params["blocks"]["up"][side]["kernel"][1] for side in "ab")
    codes, scale = source.projection(1, "up").ternary
    found = open_model(tmp_path / "hf").projection(1, "up").latent
    np.testing.assert_allclose(found, codes * scale + 2 * a @ b, atol=1e-6)


def test_the_peft_layout_and_what_its_reader_refuses(tuned, tmp_path):
    folder = bitnet_jax.export(tuned.run_dir, "peft", tmp_path / "peft")
    tensors = load_file(folder / "adapter_model.safetensors")
    assert len(tensors) == 28 and tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"].shape == (64, 4)
    assert open_model(folder).config == open_model(tuned.run_dir).config
    (folder / "bitnet_export.json").unlink()
    edit_json(folder / "adapter_config.json", use_rslora=True, lora_alpha=4)
    np.testing.assert_array_equal(*(bitnet_jax.load(model).logits([1, 2]) for model in (folder, tuned.run_dir)))
    edit_json(folder / "adapter_config.json", use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        bitnet_jax.load(folder)


@pytest.mark.release
@pytest.mark.parametrize("precision", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_data_parallel_adapters_follow_one_devices(configure, tmp_path, precision):
    common = "train.steps=3", "model.matmul=int8", "streaming.tier=disk"
    one = bitnet_jax.train(configure(BASE, tmp_path / "1", *common, "train.precision=float32"))
    two = bitnet_jax.train(configure(BASE, tmp_path / "2", *common, f"train.precision={precision}", "mesh.data=2"))
    for key, bound in (("loss", 1e-3), ("grad_norm", 2e-2)):
        assert read_rows(two.run_dir)[1][key] == pytest.approx(read_rows(one.run_dir)[1][key], rel=bound)
    assert two.val_loss == pytest.approx(one.val_loss, rel=2e-3)


@pytest.mark.release
def test_a_base_too_large_to_be_resident_says_to_stream_it(configure, tmp_path):
    huge = configure(
        "random:width=32768,heads=256,ffn=131072,layers=900", tmp_path / "run", "lora.targets=key", "lora.rank=1"
    )
    with pytest.raises(bitnet_jax.OutOfMemoryError, match=r"streaming.tier=disk"):
        bitnet_jax.train(huge)
    assert examine_config(huge)["fits"] is False and examine_config(configure(BASE, tmp_path / "run"))["fits"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lora.rank=null lora.alpha=3", "lora section has no effect"),
        ("lora.rank=null streaming.tier=host", "streaming section has no effect"),
        ("streaming.folders=a", "streaming.folders has no effect without streaming.tier=disk"),
        ("streaming.tier=disk streaming.folders=[a,./a]", "twice"),
        ("model.init_from=null", "needs a base"),
        ("lora.targets=[q_proj]", "one of query, key"),
        ("lora.targets=[]", "some projections"),
        ("run.export=gguf", "only its adapters"),
        ("train.ramp_steps=2", "doesn't work with lora.rank"),
        ("model.tie_head=false", "conflicts"),
        ("model.activation_bits=4", "conflicts"),
        ("model.init_from={0}/float model.weights=ternary", "model.weights: ternary in the config, float in"),
    ],
)
@pytest.mark.slow
def test_settings_that_cannot_work_are_refused(configure, tmp_path, overrides, message):
    bitnet_jax.export(random_model(weights="float"), "hf", tmp_path / "float")
    with pytest.raises(InputError, match=message):
        bitnet_jax.train(configure(BASE, tmp_path / "run", *overrides.format(tmp_path).split()))
