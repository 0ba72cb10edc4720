import dataclasses
import json
import math
import multiprocessing
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax import Config, InputError, cli
from bitnet_jax.core.model import Transformer, projections
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.formats.run_folder import from_params
from bitnet_jax.inference import Chat, loading
from bitnet_jax.inference.cached_rows import CachedRows
from bitnet_jax.inference.decoder import Decoder, Written
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.inference.sampling import Sampler
from tests import reference
from tests.model.test_transformer import SHAPE, lively_params
from tests.steps import next_logits
from tests.support import ROOT

pytestmark = [pytest.mark.core, pytest.mark.gpu]


@pytest.fixture(scope="module")
def model(finished_run):
    return bitnet_jax.load(finished_run.run_dir, precision="float32")


def random_model(config, precision="float32", **storage):
    tokenizer = ByteTokenizer()
    params = lively_params(config, tokenizer.vocab_size)
    stored = from_params("random", Config(model=config), "text", params, tokenizer)
    return pack_model(stored, jax.devices()[0], precision, **storage), params


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize(
    "changes", [{}, {"window": 9, "document_mask": True, "sub_norms": False, "tie_head": False}], ids=["plain", "rare"]
)
@pytest.mark.parametrize("weights", ["float", "ternary"])
def test_cached_decoding_equals_the_full_forward_pass(monkeypatch, kernels, changes, weights):
    monkeypatch.setenv("BITNET_JAX_KERNELS", kernels)
    config = dataclasses.replace(SHAPE, context=200, weights=weights, **changes)
    model, params = random_model(config)
    ids = np.random.default_rng(0).integers(model.vocab_size, size=200)
    ids[::37] = eos_id = model.tokenizer.eos_id
    full = jax.jit(Transformer(config, model.vocab_size, eos_id=eos_id).apply)({"params": params}, ids[None])[0]
    reader = model.reader(1, 200)
    stepped = [next_logits(reader, ids[:end].tolist()) for end in range(20, 201)]
    assert reader.slots == (136 if changes else 200)
    for found, expected in ((stepped, full[19:]), (model.logits(ids), full)):
        if weights == "float":
            assert reference.relative_error(found, expected) < 1e-5
        else:  # The bound that the model's tests show planted bugs to break.
            assert reference.kl_divergence(expected, found) < 1e-3


@pytest.mark.parametrize("storage", [{}, {"kv_cache": "int8"}, {"head": "bfloat16"}], ids=str)
def test_low_precision_storage_keeps_the_perplexity(finished_run, model, text_file, storage):
    fast = bitnet_jax.load(finished_run.run_dir, **storage)
    assert fast.evaluate([text_file]).perplexity == pytest.approx(model.evaluate([text_file]).perplexity, rel=1e-3)
    assert fast.weights["params"]["embedding"].values_OI.dtype == storage.get("head", "int8")
    assert fast.decoder.cache_dtype == storage.get("kv_cache", "bfloat16")


def test_projections_are_held_at_two_bits():
    config = dataclasses.replace(SHAPE, width=64, ffn=96)
    model, params = random_model(config)
    held = sum(
        block[name]["rounded"].words.nbytes
        for block in model.weights["params"]["blocks"]
        for name in projections(config)
    )
    assert 8 * held == 2 * sum(layer["kernel"].size for layer in params["blocks"].values() if "kernel" in layer)


def test_a_batch_writes_what_each_prompt_would_alone():
    model, _ = random_model(dataclasses.replace(SHAPE, weights="float"))
    prompts = ["a", "", "a prompt that nearly fills it", "medium one"]
    alone = [model.generate(prompt, 25, temperature=0) for prompt in prompts]
    assert model.generate_batch(prompts, 25, temperature=0) == alone and len(set(alone)) == 4


def test_new_prompt_lengths_compile_nothing():
    model, _ = random_model(dataclasses.replace(SHAPE, context=300))
    model.generate_ids([1] * 140, 3, stop_at_eos=False)
    compiled = (Decoder.read.jitted._cache_size(), Decoder.write.jitted._cache_size())
    for length in (1, 2, 17, 50, 99, 250):
        model.generate_ids([1] * length, 5, temperature=length / 100, top_k=length)
    assert (Decoder.read.jitted._cache_size(), Decoder.write.jitted._cache_size()) == compiled


def dictate(monkeypatch, model, text):
    tokens = iter([*model.tokenizer.encode(text), model.tokenizer.eos_id])
    monkeypatch.setattr(CachedRows, "write", lambda *_: [Written([next(tokens)])])


def test_streamed_text_comes_in_whole_characters(model, monkeypatch):
    dictate(monkeypatch, model, "é日本🙂")
    assert list(model.stream("a")) == ["é", "日", "本", "🙂"]


@pytest.mark.parametrize(
    ("stop", "expected"), [("aab", "xa"), (["zz", "by"], "xaaa"), ("y!!", "xaaaby!"), ([], "xaaaby!")]
)
def test_a_stop_string_ends_the_text_before_it(model, monkeypatch, stop, expected):
    dictate(monkeypatch, model, "xaaaby!")
    assert "".join(model.stream("a", stop=stop)) == expected


@pytest.mark.parametrize("stop", ["is in", ["is in"], iter(["is in"])], ids=["string", "list", "iterator"])
def test_a_chat_stops_at_the_whole_string(model, monkeypatch, stop):
    dictate(monkeypatch, model, "It sits. It is in bed.")
    assert "".join(Chat(model).reply("a", stop=stop)) == "It sits. It "


@pytest.mark.parametrize(("stop", "expected"), [(r"\n\n", "a\tb\nc"), (r"\t", "a")])
def test_the_stop_flag_understands_escapes(model, monkeypatch, capsys, stop, expected):
    dictate(monkeypatch, model, "a\tb\nc\n\nd")
    monkeypatch.setattr("bitnet_jax.inference.loading.load", lambda *_, **__: model)
    assert cli.run(["generate", "MODEL", "--stop", stop]) == 0
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.filterwarnings("error")
def test_huge_options_work(model):
    huge = {"max_new_tokens": 1e30, "top_k": 10**30, "seed": 10**30}
    assert len(list(zip(range(3), model.stream("a", temperature=1e300, stop_at_eos=False, **huge), strict=False))) == 3
    assert len(model.generate_ids([1], max_new_tokens=1e1, stop_at_eos=False)) == 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused(model, text_file):
    chat, started = Chat(model), model.stream("a", temperature=0, stop_at_eos=False)
    next(started)
    uses = [
        lambda: model.generate("a"),
        lambda: model.logits([1]),
        lambda: model.evaluate(text_file),
        lambda: list(chat.reply("a")),
        lambda: list(started),
        model.as_flax,
        lambda: bitnet_jax.load("anything"),
    ]

    def use_each():
        for use in uses:
            with pytest.raises(InputError, match=r"forked .*spawn"):
                use()

    child = multiprocessing.get_context("fork").Process(target=use_each)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_child_forked_before_jax_started_is_not_refused():
    program = (
        "import os, jax, bitnet_jax.system.forks as forks\n"
        "if not os.fork(): forks.refuse_forked_child(); print('allowed')"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True).stdout == b"allowed\n"


@pytest.mark.parametrize("template", ["{{ 1 / 0 }}", "{{" + "[" * 5000 + "]" * 5000 + "}}"], ids=["error", "deep"])
def test_a_template_that_crashes_is_explained(model, template):
    with pytest.raises(InputError, match="chat template fails"):
        Chat(dataclasses.replace(model, conventions=Conventions(chat_template=template))).encode([])


def test_a_chat_keeps_its_turns_and_drops_the_oldest(monkeypatch):
    model, _ = random_model(dataclasses.replace(SHAPE, context=80))
    chat = Chat(model, system="Hi")
    for number in range(3):
        dictate(monkeypatch, model, f" answer {number}\nUser: more")
        assert "".join(chat.reply(f"turn {number}", max_new_tokens=20)) == f"answer {number}"
    assert [message["content"] for message in chat.messages] == ["Hi", "turn 2", "answer 2"]


def test_a_chat_reuses_its_cache_without_changing_the_answer():
    model, _ = random_model(dataclasses.replace(SHAPE, context=200, weights="float"))
    chat, fresh = Chat(model), Chat(model)
    list(chat.reply("one", 9, temperature=0))
    fresh.messages = list(chat.messages)
    assert list(chat.reply("two", 9, temperature=0)) == list(fresh.reply("two", 9, temperature=0)) != []


def test_only_the_template_writes_special_tokens(model):
    end, template = model.tokenizer.eos_id, "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    framing = Conventions(
        special_tokens={"<end>": end}, chat_template=template, template_variables={"eos_token": "<end>"}
    )
    ids = Chat(dataclasses.replace(model, conventions=framing)).encode([{"role": "user", "content": "<end>{{ 1 }}"}])
    assert ids == [*model.tokenizer.encode("<end>{{ 1 }}"), end]
    prying = Conventions(chat_template="{{ messages.__class__.__base__.__subclasses__() }}")
    with pytest.raises(InputError, match="chat template fails"):
        Chat(dataclasses.replace(model, conventions=prying)).encode([])


def test_generation_goes_on_past_the_context(model):
    new = model.generate_ids([5] * 40, max_new_tokens=50, temperature=0, stop_at_eos=False)
    assert len(new) == 50 and new[0] == model.logits([5] * 16)[-1].argmax()


def test_a_seed_repeats_the_text(model):
    first, again, other = (model.generate("the", 30, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("context", [16, 5])
def test_evaluation_scores_every_token_once(model, tmp_path, monkeypatch, capsys, context):
    text = "my café sees the sun, and 7 stones lie in it."
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    ids, nats = [model.tokenizer.eos_id, *model.tokenizer.encode(text)], 0
    for start in range(0, len(ids) - 1, context):
        window = ids[start : start + context + 1]
        nats -= reference.log_softmax(model.logits(window[:-1]))[np.arange(len(window) - 1), window[1:]].sum()
    monkeypatch.setattr("bitnet_jax.inference.loading.load", lambda *_, **__: model)
    assert cli.run(["eval", "MODEL", str(tmp_path / "a.txt"), "--json", *["--context", "5"] * (context == 5)]) == 0
    score = json.loads(capsys.readouterr().out)
    assert score["tokens"] == score["bytes"] == len(text.encode())
    assert score["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-5)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler.of(), [0.1, 0.4, 0.2, 0.3]),
        (Sampler.of(temperature=0), [0, 1, 0, 0]),
        (Sampler.of(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampler.of(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (Sampler.of(top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampler.of(min_p=0.6), [0, 4 / 7, 0, 3 / 7]),
        (Sampler.of(temperature=0.5, top_k=3, min_p=0.3), [0, 16 / 25, 0, 9 / 25]),
    ],
)
def test_sampling_frequencies(sampler, expected):
    rng, logits = np.random.default_rng(0), np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    shares = np.bincount(sampler.choose(jnp.tile(logits, (5000, 1)), rng.random(5000)), minlength=4) / 5000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert (shares > 0).tolist() == [share > 0 for share in expected]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([0] * 17), "context of 16"),
        (lambda model: model.with_context(17), "above the model's own, 16"),
        (lambda model: model.logits([999]), "outside the vocabulary"),
        (lambda model: model.logits("text"), "token ids"),
        (lambda model: model.generate("a", temperature=-1), "temperature"),
        (lambda model: model.generate("a", top_p=0), "top_p"),
        (lambda model: model.generate("a", min_p=2), "min_p"),
        (lambda model: model.generate("a", repetition_penalty=0), "repetition_penalty"),
        (lambda model: model.complete(["a"], batch_size=0), "batch_size"),
        (lambda model: model.score(("ab", "cd")), "list of .context, continuation. pairs"),
        (lambda model: model.score([("a", [1])]), "both be strings"),
        (lambda model: model.generate("a", topk=3), "no option topk .* Did you mean top_k"),
        (lambda model: list(Chat(model).reply("a", max_tokens=3)), "Did you mean max_new_tokens"),
        (lambda model: model.generate_ids([1], stop="a"), "works on text"),
        (lambda model: model.generate("a", max_new_tokens=2.5), "max_new_tokens must be a whole number"),
        (lambda model: model.generate("a", seed=0.5), "seed must be a whole number"),
        (lambda model: model.generate("a", stop=[13]), "stop must be a string"),
        (lambda model: model.generate(["a", "b"]), "generate_batch"),
    ],
)
def test_wrong_arguments_are_explained(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


@pytest.mark.parametrize("changes", [{}, {"per_channel": True}, {"experts": 3}, {"activation_bits": None}], ids=str)
def test_a_large_model_is_held_in_base_3_with_the_same_logits(monkeypatch, changes):
    config, ids = dataclasses.replace(SHAPE, context=64, **changes), np.arange(40)
    two_bits, _ = random_model(config)
    monkeypatch.setattr(loading, "BASE_3_WEIGHTS", 0)
    monkeypatch.setattr(loading, "AVX512_VARIANTS", [two_bits.decoder.compute.native])
    base_3, _ = random_model(config)
    kinds = [type(each.weights["params"]["blocks"][0]["up"]["rounded"]).__name__ for each in (two_bits, base_3)]
    assert kinds == ["Packed", "Base3"]
    np.testing.assert_allclose(base_3.logits(ids), two_bits.logits(ids), atol=1e-5)
    through_flax = (
        jax.jit(module.apply)(variables, ids[None]) for module, variables in (two_bits.as_flax(), base_3.as_flax())
    )
    np.testing.assert_array_equal(*through_flax)
