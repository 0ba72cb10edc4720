"""`inspect`: what a model is, and which programs can run it."""

from pathlib import Path
from typing import Any

import jax

from bitnet_jax.backends.grid import grid_of, packed_bytes, projection_bits
from bitnet_jax.backends.tensors import parameter_count, projection_weights
from bitnet_jax.config import ModelConfig
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError
from bitnet_jax.formats import ollama
from bitnet_jax.formats.architectures import architecture_name
from bitnet_jax.formats.exporting.limits import check_exportable
from bitnet_jax.formats.gguf.container import read_whole_gguf, split_names
from bitnet_jax.formats.opening import LATENT_PREFIX
from bitnet_jax.weights.stored import StoredModel

_FORMATS = {"transformers": "hf", "llama.cpp": "gguf", "Ollama": "ollama"}


def inspect_model(model: StoredModel) -> dict[str, Any]:
    config, conventions = model.config, model.conventions
    renderer, path = Renderer(model.tokenizer, conventions), Path(model.origin.removeprefix(LATENT_PREFIX)).expanduser()
    types = sorted({tensor.type for tensor in read_whole_gguf(path)[1].values()}) if path.is_file() else None
    files = filter(Path.is_file, (*(path.parent / name for name in split_names(path.name)), *path.rglob("*")))
    return {
        "model": model.origin,
        "checkpoint": model.checkpoint,
        "architecture": architecture_name(config),
        **{name: getattr(config, name) for name in ("layers", "width", "ffn", "heads")},
        "kv_heads": config.kv_head_count,
        "head_dim": config.head_size,
        "activation": config.activation,
        **({"layer_types": [*config.layer_types]} if config.layer_types else {}),
        **({"experts": config.experts, "experts_per_token": config.experts_per_token} if config.experts else {}),
        **({"rotation": config.rotation} if config.rotation else {}),
        "context": config.context,
        "vocab_size": model.vocab_size,
        "tokenizer": model.tokenizer.kind,
        "parameters": parameter_count(config, model.vocab_size),
        "weights": config.weights,
        "quantization": _quantization(config) if config.weights == "ternary" else None,
        "bits_per_weight": projection_bits(config) / projection_weights(config),
        "packed_bytes": packed_bytes(config, model.vocab_size),
        "disk_bytes": sum(file.stat().st_size for file in files) if path.exists() else None,
        "gguf_types": types,
        "adapters": _adapters(model),
        "chat_template": conventions.chat_template,
        "stop_tokens": [renderer.spell([token]) for token in sorted({model.tokenizer.eos_id, *conventions.stop_ids})],
        "sampling": dict(conventions.sampling),
        "runs_in": {program: _verdict(model, program, types) for program in _FORMATS},
    }


def template_name(template: str) -> str:
    own = f"its own, of {len(template):,} characters (--json prints it)"
    return next((name for name, text in BUILT_IN.items() if template.endswith(text)), own)


def _quantization(config: ModelConfig) -> dict[str, Any]:
    unit = f"{config.scale_group} inputs" if config.scale_group else "output" if config.per_channel else "matrix"
    floats = {name: [*value] for name in ("float_layers", "float_projections") if (value := getattr(config, name))}
    return {"codes": [*grid_of(config)], "scale_per": unit, "activation_bits": config.activation_bits, **floats}


def _adapters(model: StoredModel) -> dict[str, Any] | None:
    if (adapters := model.adapters or model.merged_adapters) is None:
        return None
    lora, params, base = adapters
    count, kind = sum(leaf.size for leaf in jax.tree.leaves(params)), {"ternary": True} if lora.ternary else {}
    return {"rank": lora.rank, "targets": [*lora.targets], **kind, "parameters": count, "base": base.origin}


def _verdict(model: StoredModel, program: str, gguf_types: list[str] | None) -> str:
    """Yes, with how to get the model there, or no, with the first reason."""
    config, format = model.config, _FORMATS[program]
    try:
        check_exportable(config, model.tokenizer, format)
        if format == "ollama" and model.conventions.chat_template:
            ollama.frame_of(Renderer(model.tokenizer, model.conventions))
    except InputError as error:
        return f"no: {str(error).splitlines()[:2][-1].strip()}"
    types = {*(gguf_types or ())}
    needs = ", in a build that reads prism.hadamard keys" * bool(config.rotation and format == "gguf")
    if format == "gguf" and types and not types & {"I2_S", "PQ2_0", "PTQ1_0"}:
        return "yes, as it is" + " (Q2_0 needs a recent build)" * ("Q2_0" in types) + needs
    verdict = f"yes, after export --format {format}" + " --merge" * bool(model.adapters and format != "ollama")
    lacking = types & {*ollama.lacking_types(config)} if format == "ollama" else None
    return f"{verdict} (it lacks this file's {min(lacking)})" if lacking else verdict + needs
