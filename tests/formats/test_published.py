"""What other programs' files say, and leave unsaid."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from gguf import TokenType

import bitnet_jax
from bitnet_jax import InputError
from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data.rendering.conventions import conventions_of
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer, with_chat_template
from bitnet_jax.data.tokenizers.pretrained import byte_alphabet
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.formats.gguf.container import read_gguf, write_gguf
from bitnet_jax.formats.gguf.tokenizer import read_tokenizer
from bitnet_jax.formats.opening import open_model
from bitnet_jax.formats.tensor_files import TypeAndShape
from bitnet_jax.formats.vocabulary import BYTE_LEVEL, bpe_json
from bitnet_jax.lora.adapters import as_pairs
from tests.chat.styles import bracketed, chat, conversations
from tests.formats.models import edit_json, random_model


def foreign_gguf(tmp_path, architecture="bitnet", keys=None, model=None):
    """As another program would write it: with none of our own keys."""
    model = model or random_model(weights="float")
    metadata, tensors = read_gguf(bitnet_jax.export(model, "gguf", tmp_path / "ours.gguf", embedding_type="F32"))
    kept = {
        key.replace("bitnet.", f"{architecture}."): each for key, each in metadata.items() if "bitnet_jax" not in key
    }
    kept = {key: each.tolist() if isinstance(each, np.ndarray) else each for key, each in kept.items()}
    del kept["general.architecture"]
    layouts = {name: TypeAndShape("F32", each.shape) for name, each in tensors.items()}
    chunks = [(name, np.float32(each.values())) for name, each in tensors.items()]
    write_gguf(path := tmp_path / "theirs.gguf", architecture, kept | (keys or {}), layouts, chunks)
    return path


@pytest.mark.parametrize("key", ["prism.givens.block_size", "acme.rotation"])
def test_an_unknown_key_is_refused_and_a_quantizers_signature_is_not(tmp_path, key):
    with pytest.raises(InputError, match=f"has the key {key}"):
        open_model(foreign_gguf(tmp_path, keys={key: 512 if "size" in key else "walsh"}))
    assert open_model(foreign_gguf(tmp_path, keys={"someone.quantized_by": "x", "quantize.imatrix.file": "y"}))


@pytest.mark.parametrize(
    ("architecture", "stated", "spare_rows", "expected"),
    [
        ("bitnet-b1.58", "silu", 0, "silu"),
        ("bitnet", "relu2", 0, "relu2"),
        ("bitnet-b1.58", None, 0, "relu2"),
        ("bitnet-b1.58", None, 32_002 - 257, "silu"),
    ],
)
def test_the_activation_of_bitnet_cpps_files(tmp_path, caplog, architecture, stated, spare_rows, expected):
    keys = {f"{architecture}.hidden_activation": stated} if stated else {}
    path = foreign_gguf(tmp_path, architecture, keys, random_model(weights="float", spare_rows=spare_rows))
    assert open_model(path).config.activation == expected and ("doesn't state" in caplog.text) == (stated is None)


def test_a_relu2_export_states_its_activation_and_says_where_it_goes_wrong(tmp_path, caplog):
    model = random_model(activation="relu2", width=128, ffn=128)
    metadata, _ = read_gguf(bitnet_jax.export(model, "gguf", tmp_path / "m.gguf", ternary_type="I2_S"))
    assert metadata["bitnet-b1.58.hidden_activation"] == "relu2" and "SiLU" in caplog.text and "Arm" in caplog.text


def test_tl2_is_named(tmp_path):
    layouts, path = {"a": TypeAndShape("MXFP4", (4, 32))}, tmp_path / "m.gguf"
    write_gguf(path, "bitnet-b1.58", {}, layouts, [("a", np.zeros(40, np.uint8))])
    with pytest.raises(InputError, match="the tensor type TL2"):
        open_model(path)


def vocabulary(tokens, merges=(), kind=TokenType.CONTROL, **keys):
    spellings = [*byte_alphabet(), *(merge.replace(" ", "") for merge in merges), "<|end_of_text|>", *tokens]
    kinds = [TokenType.NORMAL] * (256 + len(merges)) + [TokenType.CONTROL] + [kind] * len(tokens)
    usual = {"model": "gpt2", "pre": "gpt-2", "tokens": spellings, "token_type": kinds, "merges": [*merges]}
    keys = usual | {"eos_token_id": 256 + len(merges)} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_2b4ts_placeholder_gives_way_to_its_real_template(caplog):
    placeholder = "{% for m in messages %}Human: {{ m.content }}\n\nBITNETAssistant: {{ eos_token }}{% endfor %}"
    renderer = Renderer(*read_tokenizer(vocabulary(["<|eot_id|>"]) | {"tokenizer.chat_template": placeholder}, "m"))
    assert bracketed(renderer, chat("q ", "a")) == "User: q<|eot_id|>Assistant: [[a<|eot_id|>]]"
    assert "placeholder" in caplog.text


@pytest.mark.parametrize(
    ("tokens", "kind", "ends"),
    [
        (["<end_of_turn>", "<start_of_turn>"], TokenType.CONTROL, ["<end_of_turn>"]),
        (["<|im_end|>", "<think>"], TokenType.USER_DEFINED, ["<|im_end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], TokenType.CONTROL, ["<|return|>", "<|call|>"]),
    ],
)
def test_a_file_stops_where_llama_cpp_does(tokens, kind, ends):
    tokenizer, conventions = read_tokenizer(vocabulary(tokens, kind=kind), "m")
    assert {Renderer(tokenizer).spell([token]) for token in conventions.stop_ids} == {"<|end_of_text|>", *ends}


def test_falcon_e_splits_off_punctuation_and_digits_and_a_missing_bos_id_is_llama_cpps():
    merges = ["1 2", "Ġ (", "a b", "( (", "' s"]
    tokenizer, conventions = read_tokenizer(vocabulary([], merges, pre="falcon_e", add_bos_token=True), "m")
    pieces = [tokenizer.token_bytes[token] for token in tokenizer.encode("12 ((ab's")]
    assert pieces == [b"1", b"2", b" ", b"((", b"ab", b"'", b"s"] and conventions.bos_id == 11


def test_modules_to_not_convert_may_name_the_tables(tmp_path):
    folder = bitnet_jax.export(random_model(), "hf-latent", tmp_path / "hf")
    (folder / "bitnet_export.json").unlink()
    usual = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(
        folder / "config.json",
        quantization_config=usual | {"modules_to_not_convert": ["lm_head", "model.embed_tokens"]},
    )
    assert open_model(folder).config.weights == "ternary"
    edit_json(folder / "config.json", quantization_config=usual | {"modules_to_not_convert": ["lm_head", "q_proj"]})
    with pytest.raises(InputError, match="modules_to_not_convert"):
        open_model(folder)


def test_a_peft_folder_brings_its_template_and_end_token_and_may_skip_layers(tmp_path):
    tokenizer = with_chat_template(ByteTokenizer(), "chatml")
    base = bitnet_jax.export(
        dataclasses.replace(random_model(tokenizer), conventions=conventions_of(tokenizer)), "hf", tmp_path / "base"
    )
    (folder := tmp_path / "peft").mkdir()
    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(base), "layers_to_transform": [1]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"layers_pattern": "layers"}))
    name = "base_model.model.model.layers.1.self_attn.q_proj.lora_{}.weight".format
    tensors = {name("A"): np.ones((2, 32), np.float32), name("B"): np.ones((32, 2), np.float32)}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_start|>", "chat_template": template}))
    model = open_model(folder)
    a, b = as_pairs(model.adapters.params)["query"]
    assert [float(np.abs(a[layer] @ b[layer]).max()) for layer in (0, 1)] == [0, 2]
    assert bracketed(Renderer(model.tokenizer, model.conventions), chat("q", "a")) == "q<|im_start|>[[a<|im_start|>]]"
    assert tokenizer.special_tokens["<|im_start|>"] in model.conventions.stop_ids


def stripping_model(folder):
    """As in Phi-3, a token takes the white space after it. Its end of a turn is no special token."""
    spellings = [*byte_alphabet(), "ĊĊ", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    layout = bpe_json(spellings, [TokenType.NORMAL] * 257 + [TokenType.CONTROL] * 3, ["Ċ Ċ"])
    stages, added = {"pre_tokenizer": BYTE_LEVEL | {"use_regex": True}, "decoder": BYTE_LEVEL}, layout["added_tokens"]
    (folder / "tokenizer.json").write_text(json.dumps(layout | stages))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    changes = {"<|im_end|>": {"rstrip": True, "special": False}, "<|im_start|>": {"lstrip": True}}
    edit_json(folder / "tokenizer.json", added_tokens=[each | changes.get(each["content"], {}) for each in added])
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>\n{{ m.role }}\n\n{% endfor %}"
    edit_json(
        folder / "tokenizer_config.json",
        eos_token="<|endoftext|>",
        chat_template=template + "{{ '<|im_start|>' * add_generation_prompt }}",
    )
    tokenizer = fixed_tokenizer(TokenizerConfig("pretrained", path=str(folder)))
    return dataclasses.replace(
        random_model(tokenizer), conventions=Renderer(tokenizer, conventions_of(tokenizer)).for_conversations()
    )


def test_added_tokens_take_their_white_space(tmp_path):
    model = stripping_model(tmp_path)
    renderer = Renderer(model.tokenizer, model.conventions)
    assert bracketed(renderer, chat("q", "a")) == "<|im_start|>q<|im_end|>user<|im_start|>[[a<|im_end|>]]assistant\n\n"
    assert model.conventions.stop_ids == {renderer.special_tokens["<|im_end|>"]}


@pytest.mark.peer
def test_added_tokens_take_their_white_space_as_in_transformers_and_so_does_an_export(tmp_path):
    import llama_cpp
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter
    from transformers import AutoTokenizer

    model = stripping_model(tmp_path)
    theirs = [*map(AutoTokenizer.from_pretrained, (tmp_path, bitnet_jax.export(model, "hf", tmp_path / "hf")))]
    llama = llama_cpp.Llama(str(bitnet_jax.export(model, "gguf", tmp_path / "m.gguf")), vocab_only=True, verbose=False)
    formatter = Jinja2ChatFormatter(llama.metadata["tokenizer.chat_template"], "", "")
    assert open_model(tmp_path / "m.gguf").conventions == model.conventions
    for messages in conversations("smollm", 100):
        ids = Renderer(model.tokenizer, model.conventions).render(messages[:-1], add_generation_prompt=True).ids
        assert [
            each.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"] for each in theirs
        ] == [ids, ids]
        assert llama.tokenize(formatter(messages=messages[:-1]).prompt.encode(), False, True) == ids
