"""Which models each format can hold. A runtime that lacks a feature loads the file anyway, and writes nonsense."""

from bitnet_jax.backends.grid import TERNARY, grid_of
from bitnet_jax.backends.tensors import projection_shapes, quantized_names
from bitnet_jax.config import LoraConfig, ModelConfig
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.formats.architectures import architecture_of
from bitnet_jax.formats.exporting.target import departures
from bitnet_jax.formats.gguf import rope
from bitnet_jax.formats.gguf.container import TYPES, type_for_codes
from bitnet_jax.formats.gguf.layout import splits_groups
from bitnet_jax.formats.gguf.tokenizer import vocabulary_keys
from bitnet_jax.formats.hf.config import fits_bitlinear
from bitnet_jax.formats.ollama import has_own_engine, lacking_types
from bitnet_jax.formats.vocabulary import tokenizer_json
from bitnet_jax.quantizers import ends_as_absmean

GGUF_FORMATS = ("gguf", "gguf-adapter", "ollama")
_NEEDS_QWENS_TOKENIZER = (
    "Before 0.30, Ollama splits any Qwen3 model's text as Qwen's tokenizer does. Train with that tokenizer, with "
    "tokenizer.kind=byte or with model.qk_norm=false. For a later Ollama, export as gguf."
)


def check_exportable(
    config: ModelConfig, tokenizer: Tokenizer | None, format: str, ternary_type: str | None = None
) -> None:
    """`tokenizer` is None for one that is yet to be learned."""
    if format == "peft":  # It holds any adapters. These limits are their base's.
        return
    if format == "gguf-adapter" and config.activation == "relu2":  # Its base is for bitnet.cpp.
        ternary_type = "I2_S"
    is_gguf = format in GGUF_FORMATS
    reasons = _beyond_architecture(config, format) or departures(config, latent=format == "hf-latent")
    if config.window is not None and config.window < config.context:
        runtime = "llama.cpp" if is_gguf else "transformers"
        reasons.append(f"{runtime} has no sliding window for this architecture. Train with model.window=null.")
    if is_gguf and config.activation != "silu" and not (config.sub_norms and ternary_type == "I2_S"):
        suits_bitnet_cpp = config.sub_norms and config.weights == "ternary" and not _beyond_i2_s(config)
        reasons.append(
            "llama.cpp would use SiLU in place of ReLU². Train with model.activation=silu, or export as hf."
            + " For bitnet.cpp, use `bitnet-jax export` with --ternary-type I2_S." * suits_bitnet_cpp
            + " bitnet.cpp has ReLU² only with sub-norms." * (ternary_type == "I2_S")
        )
    if is_gguf and config.sub_norms and not config.tie_head:
        reasons.append("llama.cpp's bitnet has no untied head. Train with model.tie_head=true, or export as hf.")
    if config.sub_norms and not config.heads_fill_width:
        reasons.append("BitNet has no model.head_dim other than width / heads. Train with model.sub_norms=false.")
    if is_gguf:
        reasons += rope.beyond_gguf(config)
    if config.weights == "ternary":
        reasons += _beyond_gguf(config) if is_gguf else _beyond_transformers(config, format)
        reasons += _beyond_i2_s(config) if ternary_type == "I2_S" else []
    if config.activation_bits not in (8, None):
        reasons.append("Its activations would have 8 bits. Train with model.activation_bits=8.")
    if format == "hf-latent" and not ends_as_absmean(config.quantizer):
        reasons.append("transformers would quantize by the mean. Train with model.quantizer=absmean, or export as hf.")
    is_packed = format == "hf" and fits_bitlinear(config)
    if is_packed and any(outputs % 4 for *_, outputs in projection_shapes(config).values()):
        reasons.append(
            "transformers packs four rows in a byte. Make model.width, model.ffn and model.kv_heads times a head's "
            "size multiples of 4, or export as hf-latent."
        )
    if tokenizer is not None:
        try:
            keys = vocabulary_keys(tokenizer, tokenizer.vocab_size) if is_gguf else tokenizer_json(tokenizer)
            if (
                format == "ollama"
                and has_own_engine(config)
                and tokenizer.kind != "byte"
                and not keys["pre"].startswith("qwen")
            ):
                reasons.append(_NEEDS_QWENS_TOKENIZER)
        except InputError as error:
            reasons.append(str(error))
    elif format == "ollama" and has_own_engine(config):
        reasons.append(_NEEDS_QWENS_TOKENIZER)
    if format == "ollama" and ternary_type in lacking_types(config):
        reasons.append(f"Ollama doesn't load {ternary_type} in this architecture. Leave out the ternary type.")
    if reasons:
        raise InputError(f"This model can't be exported as {format}:" + "".join(f"\n  {reason}" for reason in reasons))


def check_peft(config: ModelConfig, lora: LoraConfig) -> None:
    shapes = projection_shapes(config)
    if config.rotation or any(len(shapes.get(name, ())) > 2 for name in lora.targets):
        raise InputError(
            "peft holds no adapters for experts or for a model.rotation. Export as gguf-adapter, or merge."
        )


def _beyond_architecture(config: ModelConfig, format: str) -> list[str]:
    architecture, reasons = architecture_of(config), []
    if architecture.title == "BitNet" and config.qk_norm:
        return ["BitNet has no model.qk_norm, and Qwen3 no sub-norms. Train with model.sub_norms=false."]
    needed = [
        f"model.{name}={str(value).lower()}"
        for name, value in architecture.fixed.items()
        if vars(config)[name] != value
    ]
    needed += ["a model.shared_ffn"] * ("shared_ffn" in architecture.settings and not config.shared_ffn)
    if needed:
        reasons.append(f"It would be a {architecture.title}, which it differs from. Train with {' '.join(needed)}.")
    if (
        format == "hf-latent"
        and config.weights == "ternary"
        and (config.is_hybrid or config.experts or config.rotation)
    ):
        reasons.append("transformers can't train ternary linear attention, experts or rotations. Export as hf.")
    if format not in GGUF_FORMATS:
        return reasons
    sizes = config.linear_sizes
    for is_beyond, reason in (
        (config.rotation and config.sub_norms, "llama.cpp has model.rotation only with model.sub_norms=false."),
        (config.rotation and format == "ollama", "Ollama has no model.rotation. Export as gguf, for llama.cpp."),
        (not config.normalize_routing, "llama.cpp has only model.normalize_routing=true. Export as hf."),
        (sizes.key_size != sizes.value_size, "llama.cpp needs model.linear_value_dim to equal model.linear_head_dim."),
        (splits_groups(config), "llama.cpp reorders the value heads, so model.scale_group must divide their size."),
    ):
        reasons += [reason] * bool(is_beyond)
    return reasons


def _beyond_gguf(config: ModelConfig) -> list[str]:
    grid, shapes = grid_of(config), projection_shapes(config)
    sizes = {config.scale_group or shapes[name][-2] for name in quantized_names(config)}
    if all(type_for_codes(grid, size) for size in sizes):
        return []
    heads = "" if config.heads_fill_width else ", heads x head_dim"
    keys = "model.scale_group a multiple" if config.scale_group else f"model.width{heads} and model.ffn multiples"
    return [f"model.quantizer={config.quantizer} gives {grid}, which GGUF holds in blocks of 32. Make {keys} of 32."]


def _beyond_i2_s(config: ModelConfig) -> list[str]:
    shapes, block = projection_shapes(config), TYPES["I2_S"].values
    if config.experts or config.is_hybrid:
        return ["bitnet.cpp has no linear attention or experts. Use another type than I2_S."]
    if config.per_channel or config.scale_group:
        return ["I2_S has one scale for each matrix, so no model.per_channel or model.scale_group. Use Q2_0, or hf."]
    if odd := [shapes[name][-2] for name in quantized_names(config) if shapes[name][-2] % block]:
        return [f"I2_S needs model.width and model.ffn to be multiples of {block}, not {odd[0]}. Use another type."]
    return []


def _beyond_transformers(config: ModelConfig, format: str) -> list[str]:
    if not (grid := grid_of(config)).within(TERNARY):
        return [f"model.quantizer={config.quantizer} gives {grid}. Train with a ternary quantizer, or export as gguf."]
    if format == "hf-latent" and not config.activation_bits:
        return ["transformers would round its activations. Export as hf, or train with model.activation_bits=8."]
    if format == "hf-latent" and not fits_bitlinear(config):
        return [
            "transformers would quantize every projection, each with one scale. Export as hf, or train with "
            "model.per_channel=false and no model.scale_group, model.float_layers or model.float_projections."
        ]
    return []
