"""Against the real transformers and llama.cpp. With -s, each test prints what it measured."""

import copy
import ctypes
import dataclasses
import importlib
import io
import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.config import TokenizerConfig
from bitnet_jax.core.quant import Quantized, ternary_matmul
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.data.tokenizers.simple import CharTokenizer
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.gguf import tokenizer as gguf_tokenizer
from bitnet_jax.formats.gguf.container import read_gguf
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference import Chat
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection
from tests.formats.models import (
    BONSAI,
    LINEAR,
    LLAMA3,
    QWEN3,
    YARN,
    bpe,
    edit_json,
    probe_texts,
    python_source,
    random_model,
    relative_error,
)

pytestmark = pytest.mark.peer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, TOKENS = 128, 10_240
MODULES = {"query": "q", "key": "k", "value": "v", "output": "o", "gate": "gate", "up": "up", "down": "down"}
RECIPES = {
    "bitnet": "model.width=256 model.ffn=512",
    "llama": "model.width=96 model.ffn=224 model.sub_norms=false model.tie_head=false model.rope_base=500",
    "qwen3": """model.width=64 model.ffn=128 model.head_dim=32 model.sub_norms=false model.qk_norm=true
        model.scale_group=32
        model.rope_scaling={"rope_type":"yarn","factor":4,"original_max_position_embeddings":32}""",
    "llama3": """model.width=64 model.ffn=128 model.sub_norms=false model.scale_group=32
        model.rope_scaling={"rope_type":"llama3","factor":8,"original_max_position_embeddings":32}""",
    "bonsai": """model.width=128 model.ffn=256 model.sub_norms=false model.qk_norm=true model.scale_group=128
        model.activation_bits=null""",
    "relu2": "model.width=64 model.ffn=132 model.activation=relu2 model.tie_head=false",
}


@pytest.fixture(scope="module", autouse=True)
def programs():
    """Imported here, so that the other tiers can collect this file without them."""
    global llama_cpp, torch, transformers
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import llama_cpp
    import torch
    import transformers

    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("trained"), {}
    (folder / "text.txt").write_text(python_source("argparse", "inspect", "pydoc", "tarfile"), encoding="utf-8")
    shared = f"""model.layers=2 model.heads=4 model.kv_heads=2 model.context={CONTEXT} tokenizer.vocab_size=600
        train.steps=150 train.batch_size=4 mesh.data=1 run.sample_tokens=0 model.activation=silu
        optimizer.name=muon optimizer.lr=1e-2"""

    def run(name):
        if name not in runs:
            overrides = [
                *f"{shared} {RECIPES[name]}".split(),
                f"data.train={folder}/text.txt",
                f"run.dir={folder / name}",
            ]
            runs[name] = bitnet_jax.train(bitnet_jax.load_config("quickstart", overrides)).run_dir
        return runs[name]

    return run


def held_out(tokenizer, context=CONTEXT):
    ids = [tokenizer.eos_id, *tokenizer.encode(python_source("difflib"))]
    return np.array([ids[start : start + context + 1] for start in range(0, TOKENS, context)])


def perplexity(logits_of, windows):
    nats = [
        torch.nn.functional.cross_entropy(torch.tensor(np.asarray(logits_of(row[:-1].tolist()))), torch.tensor(row[1:]))
        for row in windows
    ]
    return math.exp(np.mean(nats, dtype=np.float64))


def load_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def transformers_logits(model):
    return lambda ids: model(torch.tensor([ids])).logits[0]


def llama_logits(path, **options):
    threads = {"n_threads": 1, "n_threads_batch": 1}
    model = llama_cpp.Llama(str(path), n_ctx=CONTEXT, logits_all=True, verbose=False, **threads, **options)

    def logits(ids):
        model.reset()
        model.eval(ids)
        return model.scores[: len(ids)].copy()

    return logits


def gap(label, found, expected):
    print(f"\n{label}: perplexity {found:.4f} against {expected:.4f}, {abs(found / expected - 1):.5%} apart")
    return abs(found / expected - 1)


def worst_projection_error(stored, theirs, ids):
    """Each of our projections on the very input that transformers' one was given."""
    errors, hooks = [], []
    for layer, block in enumerate(theirs.model.layers):
        for name, short in MODULES.items():

            def compare(_, inputs, output, projection=stored.projection(layer, name)):  # noqa: B008
                x = inputs[0].numpy()
                ours = (
                    x @ projection.latent
                    if projection.ternary is None
                    else ternary_matmul(x, None, projection.ternary, stored.config.activation_bits)
                )
                errors.append(relative_error(ours, output.numpy()))

            module = getattr(block.mlp if name in ("gate", "up", "down") else block.self_attn, f"{short}_proj")
            hooks.append(module.register_forward_hook(compare))
    transformers_logits(theirs)(ids)
    for hook in hooks:
        hook.remove()
    assert len(errors) == 7 * stored.config.layers
    print(f"\nworst projection: {max(errors):.1e}")
    return max(errors)


def assert_agreement(label, ours, theirs, context=CONTEXT):
    exact = bitnet_jax.load(ours, precision="float32")
    windows = held_out(exact.tokenizer, context)
    assert worst_projection_error(open_model(ours), theirs, windows[0, :-1].tolist()) < 1e-5
    assert gap(label, perplexity(transformers_logits(theirs), windows), perplexity(exact.logits, windows)) < 1e-3


@pytest.mark.parametrize("format", ["hf", "hf-latent"])
@pytest.mark.parametrize("recipe", ["bitnet", "llama", "relu2"])
def test_transformers_runs_our_export(trained, tmp_path, recipe, format):
    folder = export(trained(recipe), format, tmp_path / "m")
    assert_agreement(f"{recipe} as {format}", trained(recipe), load_transformers(folder))


@pytest.mark.release
@pytest.mark.parametrize("recipe", ["qwen3", "llama3"])
def test_transformers_runs_grouped_scales_with_float_activations(trained, tmp_path, recipe):
    exact = bitnet_jax.load(trained(recipe), precision="float32")
    theirs, windows = load_transformers(export(trained(recipe), "hf", tmp_path / "m")), held_out(exact.tokenizer)
    assert gap(recipe, perplexity(transformers_logits(theirs), windows), perplexity(exact.logits, windows)) < 1e-3


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 24}


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("Qwen3", {"rope_type": "default"}),
        ("Qwen3", {"rope_type": "yarn", **ORIGINAL}),
        ("Qwen3", {"rope_type": "yarn", **ORIGINAL, "beta_fast": 2.0, "beta_slow": 0.1, "attention_factor": 1.3}),
        ("Llama", {"rope_type": "llama3", **ORIGINAL, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("Llama", {"rope_type": "linear", "factor": 4.0}),
    ],
    ids=str,
)
def test_architectures_that_transformers_wrote_give_its_logits(tmp_path, kind, rope):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": 257, "max_position_embeddings": 96}
    config = getattr(transformers, f"{kind}Config")(rope_parameters=rope | {"rope_theta": 500.0}, **sizes)
    theirs, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), list(range(96))
    for parameter in theirs.parameters():
        parameter.normal_(parameter.ndim == 1, 0.15)
    theirs.save_pretrained(tmp_path / "theirs")
    tokenizer = transformers.AutoTokenizer.from_pretrained(export(random_model(), "hf", tmp_path / "bytes"))
    tokenizer.save_pretrained(tmp_path / "theirs")
    expected, stored = transformers_logits(theirs)(ids).numpy(), open_model(tmp_path / "theirs")
    found = bitnet_jax.load(tmp_path / "theirs", precision="float32").logits(ids)
    print(f"\nlargest difference in the logits: {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    again = load_transformers(export(stored, "hf", tmp_path / "again"))
    np.testing.assert_allclose(transformers_logits(again)(ids), expected, rtol=0, atol=1e-6)


def test_transformers_runs_a_packed_qwen3(tmp_path):
    folder = export(random_model(rope_scaling=YARN, context=CONTEXT, **QWEN3), "hf", tmp_path / "m")
    assert_agreement("a packed Qwen3", folder, load_transformers(folder))


def test_the_model_card_runs_and_latent_weights_train(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(export(trained("relu2"), "hf-latent", tmp_path / "m"))
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", (tmp_path / "m" / "README.md").read_text())[1], names)
    ours = bitnet_jax.load(".", precision="float32")
    assert names["tokenizer"].decode(names["output"][0]).startswith("the" + ours.generate("the", 5, temperature=0))
    with torch.enable_grad():
        names["model"].train()(names["output"], labels=names["output"]).loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in names["model"].parameters())


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("bitnet", {}),
        ("bitnet", {"ternary_type": "TQ1_0", "embedding_type": "Q8_0"}),
        ("llama", {}),
        ("qwen3", {}),
        ("llama3", {}),
        ("bonsai", {}),
    ],
)
def test_llama_cpp_runs_our_export(trained, tmp_path, recipe, options):
    path, exact = (
        export(trained(recipe), "gguf", tmp_path / "m.gguf", **options),
        bitnet_jax.load(trained(recipe), precision="float32"),
    )
    windows = held_out(exact.tokenizer)
    expected = perplexity(exact.logits, windows)
    assert gap(f"llama.cpp, {recipe} {options}", perplexity(llama_logits(path), windows), expected) < 0.01
    assert gap("our defaults, from that file", perplexity(bitnet_jax.load(path).logits, windows), expected) < 0.01
    assert (
        gap("our defaults, from the run", perplexity(bitnet_jax.load(trained(recipe)).logits, windows), expected) < 0.01
    )


@pytest.mark.parametrize("qk_norm", ["true", "false"])
def test_q2_0_is_what_llama_cpps_quantizer_writes(tmp_path, qk_norm):
    model, ids = open_model(f"{BONSAI},qk_norm={qk_norm},context={CONTEXT}"), list(range(CONTEXT))
    floats = dataclasses.replace(
        model,
        config=dataclasses.replace(model.config, weights="float", scale_group=None, activation_bits=8),
        projection=lambda *at: Projection(effective_weights(model.projection(*at)), None),
        table_group=None,
    )
    source, theirs = export(floats, "gguf", tmp_path / "f16.gguf"), tmp_path / "theirs.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure, options.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q2_0, True, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(theirs), ctypes.byref(options)) == 0
    ours = export(model, "gguf", tmp_path / "ours.gguf", ternary_type="Q2_0")
    (keys, written), (their_keys, expected) = read_gguf(ours), read_gguf(theirs)
    assert keys["general.file_type"] == their_keys["general.file_type"]
    assert {name: each.raw().tobytes() for name, each in written.items()} == {
        name: each.raw().tobytes() for name, each in expected.items()
    }
    back = open_model(theirs)
    assert (back.config, back.table_group) == (model.config, 128)
    logits = bitnet_jax.load(theirs, precision="float32").logits(ids)
    assert relative_error(llama_logits(ours)(ids), logits) < 0.03
    assert (
        relative_error(transformers_logits(load_transformers(export(back, "hf", tmp_path / "m")))(ids), logits) < 1e-5
    )


def test_the_perplexity_bound_catches_a_wrong_activation(trained, tmp_path):
    exact = bitnet_jax.load(trained("bitnet"), precision="float32")
    edit_json(export(trained("bitnet"), "hf", tmp_path / "m") / "config.json", hidden_act="relu2")
    wrong, windows = transformers_logits(load_transformers(tmp_path / "m")), held_out(exact.tokenizer)[:20]
    assert gap("a wrong activation", perplexity(wrong, windows), perplexity(exact.logits, windows)) > 0.01


@pytest.mark.parametrize("sub_norms", [True, False])
def test_llama_cpp_pairs_rope_dimensions_as_we_do(tmp_path, sub_norms):
    """A briefly trained model's perplexity hardly depends on that, and a random one's logits do."""
    model, ids = random_model(width=256, ffn=256, layers=1, sub_norms=sub_norms), list(range(16))
    expected = pack_model(model, jax.devices()[0], "float32").logits(ids)

    def with_neighbours_paired(layer, name):
        codes, scale = model.projection(layer, name).ternary
        if name in ("query", "key"):
            codes = codes.reshape(len(codes), -1, 2, 32).swapaxes(2, 3).reshape(codes.shape)
        return Projection(None, Quantized(codes, scale))

    right, wrong = (
        relative_error(llama_logits(export(stored, "gguf", tmp_path / "m.gguf"))(ids), expected)
        for stored in (model, dataclasses.replace(model, projection=with_neighbours_paired))
    )
    print(f"\nlogits: {right:.2%} apart, and {wrong:.2%} with a wrong RoPE layout")
    assert right < 0.03 < wrong


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sub_norms": False},
        QWEN3,
        QWEN3 | {"rope_scaling": YARN},
        {"sub_norms": False, "head_dim": 16, "rope_scaling": LLAMA3},
        {"rope_scaling": LINEAR},
        {"rope_scaling": YARN},
    ],
    ids=["bitnet", "llama", "qwen3", "qwen3 yarn", "llama3", "bitnet linear", "bitnet yarn"],
)
def test_float_exports_give_our_logits(tmp_path, settings):
    model, ids = random_model(spare_rows=3, weights="float", context=CONTEXT, **settings), list(range(CONTEXT))
    expected = pack_model(model, jax.devices()[0], "float32").logits(ids)
    if model.config.rope_scaling:  # The bounds below would catch a program that ignored it.
        unscaled = dataclasses.replace(model, config=dataclasses.replace(model.config, rope_scaling=None))
        assert relative_error(pack_model(unscaled, jax.devices()[0], "float32").logits(ids), expected) > 0.02
    assert (
        relative_error(transformers_logits(load_transformers(export(model, "hf", tmp_path / "m")))(ids), expected)
        < 1e-5
    )
    assert relative_error(llama_logits(export(model, "gguf", tmp_path / "m.gguf"))(ids), expected) < 5e-3


def llama_style_sentencepiece(folder):
    import sentencepiece

    model, lines = io.BytesIO(), iter(python_source("argparse").splitlines())
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, model_type="bpe", vocab_size=600, minloglevel=2, **options
    )
    (folder / "own.model").write_bytes(model.getvalue())
    return str(folder / "own.model")


def llama3_style_json(folder, qwen=None):
    import tokenizers

    tokenizer, pattern = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True)), gguf_tokenizer._LLAMA3_PATTERN
    if qwen:
        pattern = importlib.import_module(f"transformers.models.{qwen}.tokenization_{qwen}").PRETOKENIZE_REGEX
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    splitters = tokenizers.pre_tokenizers
    words = splitters.Split(tokenizers.Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=splitters.ByteLevel.alphabet(), special_tokens=["<|end_of_text|>"]
    )
    tokenizer.train_from_iterator([python_source("argparse")], trainer)
    tokenizer.save(str(folder / "own.json"))
    return str(folder / "own.json")


def exported_json(tokenizer):
    return lambda folder: str(export(random_model(tokenizer()), "hf", folder / "first") / "tokenizer.json")


PRETRAINED = {
    "smollm": lambda _: SMOLLM,
    "gpt2": lambda _: "openai-community/gpt2",
    "neox": lambda _: "EleutherAI/pythia-70m",
    "llama2": llama_style_sentencepiece,
    "llama3": llama3_style_json,
    "qwen": lambda folder: llama3_style_json(folder, "qwen2"),
    "qwen3.5": lambda folder: llama3_style_json(folder, "qwen3_5"),
    "bpe again": exported_json(bpe),
    "byte again": exported_json(lambda: None),
}


@pytest.mark.parametrize("kind", ["bpe", "byte", "char", *PRETRAINED])
def test_both_programs_give_our_token_ids(tmp_path, kind):
    texts = probe_texts()
    if kind in PRETRAINED:
        tokenizer = fixed_tokenizer(TokenizerConfig("pretrained", path=PRETRAINED[kind](tmp_path)))
    else:
        tokenizer = {"bpe": bpe(), "byte": None, "char": CharTokenizer("".join(sorted(set("".join(texts)))))}[kind]
    model = random_model(tokenizer, spare_rows=5)
    theirs = transformers.AutoTokenizer.from_pretrained(export(model, "hf", tmp_path / "m"))
    path = export(model, "gguf", tmp_path / "m.gguf")
    llama = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    from_standard_keys, _ = gguf_tokenizer.read_tokenizer(read_gguf(path)[0], "the file")
    assert theirs.eos_token_id == llama.token_eos() == from_standard_keys.eos_id == model.tokenizer.eos_id
    for text in texts:
        ids = model.tokenizer.encode(text)
        assert theirs(text)["input_ids"] == ids
        assert llama.tokenize(text.encode()) == ids
        assert from_standard_keys.encode(text) == ids
        assert theirs.decode(ids) == text


@pytest.mark.parametrize(
    ("recipe", "linear_class", "mode"),
    [
        ("relu2", "autobitlinear", "offline"),
        ("relu2", "autobitlinear", "online"),
        ("relu2", "bitlinear", "offline"),
        ("llama", "bitlinear", "offline"),
        ("llama", None, None),
    ],
)
def test_checkpoints_that_transformers_wrote(trained, tmp_path, recipe, linear_class, mode):
    """Only the float weights are ours: transformers quantizes, packs, shards and saves them."""
    from transformers.integrations.bitnet import pack_weights, replace_with_bitnet_linear

    stored = open_model(trained(recipe))
    matrix = effective_weights if linear_class is None else lambda projection: projection.latent
    floats = dataclasses.replace(
        stored,
        config=dataclasses.replace(stored.config, weights="float"),
        projection=lambda *key: Projection(matrix(stored.projection(*key)), None),
    )
    model = load_transformers(export(floats, "hf", tmp_path / "float"))
    if linear_class:
        state = copy.deepcopy(model.state_dict())
        for name in [name for name in state if name.endswith("_proj.weight") and mode == "offline"]:
            scale = state[name].abs().mean().reshape(1)
            state[name] = pack_weights((state[name] / scale).round().clamp(-1, 1))
            state[f"{name}_scale"] = 1 / scale if linear_class == "bitlinear" else scale
        quantization = transformers.BitNetQuantConfig(linear_class=linear_class, quantization_mode=mode)
        model.config.quantization_config = quantization
        replace_with_bitnet_linear(model, ["lm_head"], quantization)
    model.save_pretrained(tmp_path / "theirs", state_dict=state if linear_class else None, max_shard_size="200kB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "float", add_bos_token=True, bos_token="<unk>")
    tokenizer.save_pretrained(tmp_path / "theirs")
    assert (tmp_path / "theirs" / "model.safetensors.index.json").exists()
    theirs = load_transformers(tmp_path / "theirs")
    assert_agreement(f"{recipe}, {linear_class} {mode}", tmp_path / "theirs", theirs)

    imported = open_model(tmp_path / "theirs")
    ids = [imported.conventions.bos_id, *imported.tokenizer.encode("def main(")]
    again = transformers.AutoTokenizer.from_pretrained(export(imported, "hf", tmp_path / "again"))
    assert tokenizer("def main(")["input_ids"] == again("def main(")["input_ids"] == ids
    theirs.save_pretrained(tmp_path / "saved again", save_original_format=False)
    tokenizer.save_pretrained(tmp_path / "saved again")
    first, second = (
        effective_weights(model.projection(1, "up")) for model in (imported, open_model(tmp_path / "saved again"))
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.release
def test_smollm_agrees_with_transformers():
    assert_agreement("SmolLM2", SMOLLM, load_transformers(SMOLLM), context=256)


def test_smollm_holds_the_conversation_that_it_holds_in_transformers():
    questions = ["What is the capital of France?", "And of Italy?"]
    command = [sys.executable, "-m", "bitnet_jax", "chat", SMOLLM, "--temperature", "0", "--max-new-tokens", "8"]
    answers = subprocess.run(command, input="\n".join(questions), capture_output=True, text=True, check=True).stdout
    print(answers)
    theirs, tokenizer, messages = load_transformers(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM), []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new_ids = theirs.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(new_ids, skip_special_tokens=True)})
    assert answers.splitlines() == [message["content"] for message in messages[1::2]]
    assert re.search(r"Paris.*\n.*Rome", answers)


def test_smollm_is_prompted_as_transformers_prompts_it(tmp_path):
    real = open_model(SMOLLM)
    small = dataclasses.replace(random_model(real.tokenizer), conventions=real.conventions)
    folder, path = export(small, "hf", tmp_path / "m"), export(small, "gguf", tmp_path / "m.gguf")
    tokenizer, conventions = gguf_tokenizer.read_tokenizer(read_gguf(path)[0], "the file")
    turns = [("user", " Hi, 世界!\n"), ("assistant", "Hello."), ("user", "What is 12 + 30?")]
    for system in ([], [("system", "Be brief.")]):
        messages = [{"role": role, "content": content} for role, content in system + turns]
        expected, exported = (
            transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages, add_generation_prompt=True)
            for name in (SMOLLM, folder)
        )
        assert exported["input_ids"] == expected["input_ids"]
        for stored in (small, dataclasses.replace(small, tokenizer=tokenizer, conventions=conventions)):
            assert Chat(pack_model(stored, jax.devices()[0])).encode(messages) == expected["input_ids"]
