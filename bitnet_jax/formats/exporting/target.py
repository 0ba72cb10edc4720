"""The model as transformers and llama.cpp compute it, in NumPy. An export is refused if the code has left it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from bitnet_jax.config import LoraConfig, ModelConfig, RopeScaling
from bitnet_jax.errors import InputError
from bitnet_jax.formats.names import unnamed_tensors
from bitnet_jax.lora.adapters import adapter_variables, as_params
from bitnet_jax.model import BitLinear, Compute, Transformer, Tree
from bitnet_jax.model.routes import miniature, random_params
from bitnet_jax.ops import reference
from bitnet_jax.ops.checking import ROW_SCALES, TOLERANCE, draw, tie_free_rows
from bitnet_jax.quant import Quantized, Quantizer

_FIX = "Undo that edit to export the model. bitnet_jax itself loads the run as it is."
_VOCABULARY = 12


def departures(config: ModelConfig, latent: bool) -> list[str]:
    """Why the other programs would compute something else. With `latent` they quantize the weights themselves."""
    if added := unnamed_tensors(config):
        return [f"The other program has no place for {', '.join(added)}. {_FIX}"]
    reasons = []
    if not _has_standard_blocks(config):
        reasons.append(f"The model's code doesn't compute BitNet's, Llama's or Qwen3's logits. {_FIX}")
    if config.weights == "ternary" and not _has_standard_linear(latent):
        reasons.append(f"BitLinear doesn't round and multiply as the other program does. {_FIX}")
    return reasons


def check_adapters() -> None:
    """PEFT and merging both take an adapter to add `x @ a @ b * alpha / rank`."""
    x, a, b = draw(4, 8), draw(8, 2, seed=1), draw(2, 8, seed=2)
    adapters = adapter_variables(as_params({"up": (a, b)}), LoraConfig(rank=2, alpha=3))["up"]
    variables = {"params": {"kernel": np.zeros((8, 8), np.float32)}, "adapters": adapters}
    if not _agree(BitLinear(8, "float").apply, x @ a @ b * 1.5, variables, x):
        raise InputError(f"The adapters' code doesn't compute standard LoRA. {_FIX}")


def _has_standard_blocks(config: ModelConfig) -> bool:
    """Unrolled, as a loaded model runs."""
    model, ids = Transformer(miniature(config), _VOCABULARY, Compute(unroll=True)), np.arange(_VOCABULARY)
    try:
        params = random_params(model)
        params["embedding"] *= np.tile(ROW_SCALES, 2)[:, None]  # So that a changed epsilon, clip or cap shows.
        expected = _logits(model.config, params, ids)
    except (KeyError, TypeError, ValueError):  # A tensor is gone, or has another shape.
        return False
    return _agree(lambda params: model.apply({"params": params}, ids[None])[0], expected, params)


def _has_standard_linear(latent: bool) -> bool:
    x, w = tie_free_rows(256, 127), draw(256, 8)
    step, scale = np.abs(x).max(-1, keepdims=True) / 127, np.abs(w).mean(keepdims=True)
    codes: Any = np.clip(np.rint(w / scale), -1, 1).astype(np.int8)
    variables = {"params": {"kernel": w}} if latent else {"quantized": {"kernel": Quantized(codes, scale)}}
    return _agree(
        BitLinear(8, quantize=partial(reference.quantize, quantizer=Quantizer())).apply,
        np.rint(x / step) * step @ (codes * scale),
        variables,
        x,
    )


def _agree(function: Callable[..., Any], expected: np.ndarray, *arguments: Any) -> bool:
    with jax.default_matmul_precision("highest"):
        gaps = np.linalg.norm(np.asarray(jax.jit(function)(*arguments)) - expected, axis=-1)
    return bool((gaps <= TOLERANCE * np.linalg.norm(expected, axis=-1)).all())


def waves(config: ModelConfig) -> tuple[float, list[float]]:
    """RoPE's amplitude, and what each wave's frequency is divided by."""
    scaling = config.rope_scaling or RopeScaling("linear", 1)
    return scaling.amplitude, scaling.slowdowns(config.head_dim, config.rope_base)


def _logits(config: ModelConfig, params: Tree, ids: np.ndarray) -> np.ndarray:
    from scipy.special import expit, softmax  # Slow to load, and only an export needs it.

    def norm(x: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        return x if gain is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * gain

    def heads(x: np.ndarray, turns: Any = 1, gain: np.ndarray | None = None) -> np.ndarray:
        """As complex numbers, so that RoPE is a product."""
        real, imaginary = np.split(norm(x.reshape(len(ids), -1, config.head_dim), gain), 2, axis=-1)
        return np.repeat((real + 1j * imaginary) * turns, config.heads // real.shape[1], axis=1)

    amplitude, slowdowns = waves(config)
    periods = config.rope_base ** (np.arange(0, config.head_dim, 2) / config.head_dim) * slowdowns
    turns = amplitude * np.exp(1j * ids[:, None, None] / periods)
    x = params["embedding"][ids].astype(np.float64)
    for layer in range(config.layers):
        w = {name: next(iter(own.values()))[layer] for name, own in params["blocks"].items()}
        h = norm(x, w["attention_norm"])
        q, k = (heads(h @ w[name], turns, w.get(f"{name}_norm")) for name in ("query", "key"))
        scores = np.einsum("the,she->hts", q, k.conj()).real
        shares = softmax(np.where(ids <= ids[:, None], scores / config.head_dim**0.5, -np.inf), axis=-1)
        mixed = np.einsum("hts,she->the", shares, heads(h @ w["value"]))
        mixed = np.concatenate([mixed.real, mixed.imag], axis=-1).reshape(len(ids), -1)
        x = x + norm(mixed, w.get("attention_sub_norm")) @ w["output"]
        gate, up = (norm(x, w["ffn_norm"]) @ w[name] for name in ("gate", "up"))
        gated = (gate * expit(gate) if config.activation == "silu" else np.maximum(gate, 0) ** 2) * up
        x = x + norm(gated, w.get("ffn_sub_norm")) @ w["down"]
    return norm(x, params["final_norm"]["gain"]) @ params["embedding" if config.tie_head else "head"].T
