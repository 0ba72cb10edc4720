"""Hybrids, experts and rotations against the real transformers and llama.cpp. With -s, each prints what it measured."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import bitnet_jax
from bitnet_jax.core.model import Transformer
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.gguf.container import read_gguf
from bitnet_jax.formats.opening import open_model
from bitnet_jax.inference.loading import pack_model
from tests.architectures.kinds import EVERYTHING, EXPERTS, HYBRID, errors, float_params, overrides
from tests.architectures.prism import BONSAI_2, as_prism
from tests.chat.styles import chat
from tests.formats import test_peers as peers
from tests.formats.models import python_source, random_model, relative_error
from tests.formats.test_peers import CONTEXT, llama_logits, load_transformers, programs, transformers_logits  # noqa: F401
from tests.journeys.test_programs import ollama  # noqa: F401

pytestmark = pytest.mark.peer

SIZES = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 257}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
CONFIGS = {
    "Qwen3_5Text": LINEAR | {"num_hidden_layers": 4, "intermediate_size": 80},
    "Qwen3_5MoeText": LINEAR | ROUTED | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 40},
    "Qwen3Moe": ROUTED | {"num_hidden_layers": 2},
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_models_that_transformers_wrote_give_its_logits_and_gradients(tmp_path, kind):
    torch, transformers = peers.torch, peers.transformers
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES, **CONFIGS[kind], max_position_embeddings=96)
    theirs, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), list(range(96))
    for name, parameter in theirs.named_parameters():
        parameter.add_(0.15 * torch.randn_like(parameter) - 4 * name.endswith("A_log"))  # So that states last.
    tokenizer = transformers.AutoTokenizer.from_pretrained(export(random_model(), "hf", tmp_path / "bytes"))

    def opened(name):
        theirs.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        return open_model(tmp_path / name)

    expected, stored = transformers_logits(theirs)(ids).numpy(), opened("theirs")
    found = bitnet_jax.load(tmp_path / "theirs", precision="float32").logits(ids)
    print(f"\nlargest difference in the logits: {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    again = load_transformers(export(stored, "hf", tmp_path / "again"))
    np.testing.assert_allclose(transformers_logits(again)(ids), expected, rtol=0, atol=1e-5)

    # The reader is affine, so a step along their gradient shows that gradient in our layout.
    config, params = float_params(stored)
    with torch.enable_grad():
        transformers_logits(theirs)(ids).logsumexp(-1).sum().backward()
    for parameter in theirs.parameters():
        parameter.add_(parameter.grad)
    wanted = jax.tree.map(np.subtract, float_params(opened("stepped"))[1], params)
    model = Transformer(config, 257)
    loss = lambda own: jax.nn.logsumexp(model.apply({"params": own}, np.array([ids])), -1).sum()  # noqa: E731
    worst = max(errors(jax.jit(jax.grad(loss))(params), wanted).values())
    print(f"worst gradient: {worst:.1e}")
    assert worst < 1e-4


@pytest.mark.parametrize(
    "settings",
    [HYBRID, EXPERTS, EVERYTHING, {"sub_norms": False, "rotation": 16}],
    ids=["hybrid", "experts", "everything", "rotated llama"],
)
def test_float_exports_give_our_logits(tmp_path, settings):
    model, ids = random_model(weights="float", context=CONTEXT, **settings), list(range(CONTEXT))
    expected = pack_model(model, jax.devices()[0], "float32").logits(ids)
    assert (
        relative_error(transformers_logits(load_transformers(export(model, "hf", tmp_path / "m")))(ids), expected)
        < 1e-5
    )
    found = llama_logits(export(model, "gguf", tmp_path / "m.gguf"))(ids)
    by_token = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # llama.cpp rounds activations to float16. At a router's near tie, that gives a token another expert.
    error = np.median(by_token) if model.config.experts else relative_error(found, expected)
    print(f"\nllama.cpp's logits: {error:.1e} apart")
    assert error < 5e-3


@pytest.mark.parametrize(
    "settings", [EVERYTHING, pytest.param(EXPERTS, marks=pytest.mark.release)], ids=["everything", "experts"]
)
def test_both_programs_run_a_trained_ternary_model(tmp_path, settings):
    (tmp_path / "text.txt").write_text(python_source("argparse", "inspect", "pydoc"), encoding="utf-8")
    shared = f"""model.width=64 model.ffn=64 model.layers=2 model.heads=4 model.kv_heads=2 model.context={CONTEXT}
        tokenizer.vocab_size=600 train.steps=100 train.batch_size=4 mesh.data=1 run.sample_tokens=0 optimizer.name=muon
        optimizer.lr=1e-2 model.activation=silu data.train={tmp_path}/text.txt run.dir={tmp_path}/run"""
    run = bitnet_jax.train(bitnet_jax.load_config("quickstart", [*shared.split(), *overrides(settings)])).run_dir
    exact = bitnet_jax.load(run, precision="float32")
    windows = peers.held_out(exact.tokenizer)[:40]
    expected = peers.perplexity(exact.logits, windows)
    for label, logits in (
        ("llama.cpp", llama_logits(export(run, "gguf", tmp_path / "m.gguf"))),
        ("transformers", transformers_logits(load_transformers(export(run, "hf", tmp_path / "m")))),
        ("our defaults", bitnet_jax.load(tmp_path / "m.gguf").logits),
    ):
        assert peers.gap(label, peers.perplexity(logits, windows), expected) < 0.01


@pytest.mark.release
def test_llama_cpp_applies_adapters_to_each_new_projection(tmp_path, text_file):
    base = export(random_model(weights="float", context=CONTEXT, **EVERYTHING), "gguf", tmp_path / "base.gguf")
    settings = f"""model.init_from={base} lora.rank=4 data.train={text_file} run.dir={tmp_path}/run train.steps=10
        train.batch_size=2 mesh.data=1 run.sample_tokens=0 optimizer.name=adamw optimizer.lr=0.01"""
    run, ids = bitnet_jax.train(bitnet_jax.load_config("quickstart", settings.split())).run_dir, list(range(64))
    adapter, expected = (
        export(run, "gguf-adapter", tmp_path / "a.gguf"),
        bitnet_jax.load(run, "best", "float32").logits(ids),
    )
    found = llama_logits(base, lora_path=str(adapter))(ids)
    assert relative_error(found, expected) < 0.01 < 0.1 < relative_error(llama_logits(base)(ids), expected)


def test_a_rotated_hybrid_in_prisms_form_learns_facts_and_answers_them_in_llama_cpp(tmp_path):
    model = open_model(BONSAI_2)
    [base] = as_prism(export(model, "gguf", tmp_path / "ours.gguf", ternary_type="Q2_0"), tmp_path, "PTQ1_0")
    facts = {
        f"{animal}?": f" box {17 * n + 11}." for n, animal in enumerate(["cat", "dog", "owl", "yak", "eel", "hen"])
    }
    (tmp_path / "facts.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in facts.items()) * 20)
    settings = f"""model.init_from={base} lora.rank=16 lora.ternary=true data.train={tmp_path}/facts.jsonl
        data.prompt_key=q data.text_key=a data.validation_fraction=0 run.dir={tmp_path}/run train.steps=200
        train.batch_size=2 mesh.data=1 run.sample_tokens=0 optimizer.name=adamw"""
    run = bitnet_jax.train(bitnet_jax.load_config("quickstart", settings.split())).run_dir
    path = export(run, "gguf", tmp_path / "tuned.gguf", merge=True, ternary_type="Q2_0")
    types = [{name: each.type for name, each in read_gguf(own)[1].items()} for own in (path, tmp_path / "ours.gguf")]
    assert types[0] == types[1]
    assert dataclasses.replace(open_model(path).config, rotation_signs=()).resolved == model.config.resolved
    llama = peers.llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)
    for question, answer in facts.items():
        llama.reset()
        prompt = [model.tokenizer.eos_id, *model.tokenizer.encode(question)]
        assert llama(prompt, max_tokens=12, temperature=0)["choices"][0]["text"] == answer


@pytest.mark.parametrize(
    "settings",
    [HYBRID, EXPERTS, pytest.param(EVERYTHING | {"rotation": None}, marks=pytest.mark.release)],
    ids=["hybrid", "experts", "both"],
)
def test_ollama_gives_our_probabilities(ollama, tmp_path, settings):  # noqa: F811
    model = random_model(context=256, **settings)
    conventions = dataclasses.replace(model.conventions, chat_template=BUILT_IN["plain"])
    table = model.table("embedding", slice(None)).copy()
    table[128:] = 0  # Ollama returns nothing for bytes that aren't UTF-8.
    model = dataclasses.replace(model, conventions=conventions, table=lambda _, rows: table[rows])
    folder = export(model, "ollama", tmp_path / "m")
    ollama.create(name := tmp_path.name[-8:].strip("_"), folder)
    ours, gaps = bitnet_jax.load(folder / "model.gguf", precision="float32"), []
    for question in ("a", "What is it?", "Seven of nine", "Tell me a longer story, please.", "why"):
        reply = ollama.chat(name, chat(question), logprobs=True, top_logprobs=5)
        ids = ours.renderer.render(chat(question), add_generation_prompt=True).ids
        expected = np.sort(jax.nn.log_softmax(ours.logits(ids)[-1]))[:-6:-1]
        gaps.append(abs(expected - [each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]]).max())
    print(f"\nlog-probabilities: {np.round(gaps, 3)} apart")
    assert np.median(gaps) < 0.05
