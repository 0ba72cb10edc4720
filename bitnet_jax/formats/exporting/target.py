"""An export's two checks: the code must compute what transformers and llama.cpp do, and the file must read back."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.checking import ROW_SCALES, TOLERANCE, draw, tie_free_rows
from bitnet_jax.backends.routes import VOCABULARY, probe, probe_config
from bitnet_jax.backends.tensors import attention_windows, projection_shapes
from bitnet_jax.config import LoraConfig, ModelConfig, RopeScaling
from bitnet_jax.config.schema import MODEL_RULES
from bitnet_jax.core.model import Arithmetic, BitLinear, Transformer, Tree
from bitnet_jax.core.quant import Quantized
from bitnet_jax.errors import InputError
from bitnet_jax.formats.names import Part, parts, unnamed_tensors
from bitnet_jax.lora.adapters import as_params, scaled_pairs
from bitnet_jax.system.console import with_progress
from bitnet_jax.weights.latent import by_scale, effective_weights
from bitnet_jax.weights.stored import StoredModel, row_ranges

_FIX = "Undo that edit to export the model. bitnet_jax itself loads the run as it is."
# Each type's largest rounding error, relative to the largest value in the row.
ROUNDING = {"F32": 0.0, "F16": 2.0**-11, "BF16": 2.0**-8, "Q8_0": 0.51 / 127}
_HALF_STEP = 2.0**-24  # between the smallest float16 values


def departures(config: ModelConfig, latent: bool) -> list[str]:
    """Why the other programs would compute something else. With `latent` they quantize the weights themselves."""
    if keys := [f"model.{name}" for name in config.changed_settings if MODEL_RULES[name].export == "refused"]:
        return [
            f"The other program has no {', '.join(keys)}. bitnet_jax itself loads the run as it is. If a key only "
            'shapes training, declare it with setting(..., export="ignored").'
        ]
    stacked = [name for name, shape in projection_shapes(config).items() if len(shape) > 2]
    if added := unnamed_tensors(config) + [f"the experts of {name}" for name in stacked]:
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
    adapter = scaled_pairs(as_params({"up": (a, b)}), LoraConfig(rank=2, alpha=3))["up"]
    variables = {"params": {"kernel": np.zeros((8, 8), np.float32), "adapter": adapter}}
    if not _agree(BitLinear(8).apply, x @ a @ b * 1.5, variables, x):
        raise InputError(f"The adapters' code doesn't compute standard LoRA. {_FIX}")


def _has_standard_blocks(config: ModelConfig) -> bool:
    # A fixed window shows in the trace, however long it is. `check_exportable` refuses that of the config.
    if any(window != config.window and (window or math.inf) < config.context for window in attention_windows(config)):
        return False
    model = Transformer(dataclasses.replace(probe_config(config), window=None), VOCABULARY)
    try:
        params, ids_BT = probe(model)
        params["embedding"] *= np.tile(ROW_SCALES, 2)[:, None]  # So that a changed epsilon, clip or cap shows.
        expected = _logits(model.config, params, ids_BT[0])
    except (KeyError, TypeError, ValueError):  # A tensor is gone, or has another shape.
        return False
    return _agree(lambda params: model.apply({"params": params}, ids_BT)[0], expected, params)


def _has_standard_linear(latent: bool) -> bool:
    x, w = tie_free_rows(256, 127), draw(256, 8)
    step, scale = np.abs(x).max(-1, keepdims=True) / 127, np.abs(w).mean(keepdims=True)
    codes: Any = np.clip(np.rint(w / scale), -1, 1).astype(np.int8)
    params = {"kernel": w} if latent else {"rounded": Quantized(codes, scale), "arithmetic": Arithmetic()}
    return _agree(BitLinear(8).apply, np.rint(x / step) * step @ (codes * scale), {"params": params}, x)


def _agree(function: Callable[..., Any], expected: np.ndarray, *arguments: Any) -> bool:
    with jax.default_matmul_precision("highest"):
        gaps = np.linalg.norm(np.asarray(jax.jit(function)(*arguments)) - expected, axis=-1)
    return bool((gaps <= TOLERANCE * np.linalg.norm(expected, axis=-1)).all())


def waves(config: ModelConfig) -> tuple[float, list[float]]:
    """RoPE's amplitude, and what each wave's frequency is divided by."""
    scaling = config.rope_scaling or RopeScaling("linear", 1)
    return scaling.amplitude, scaling.slowdowns(config.head_size, config.rope_base)


def _logits(config: ModelConfig, params: Tree, ids: np.ndarray) -> np.ndarray:
    from scipy.special import expit, softmax  # Slow to load, and only an export needs it.

    def norm(x: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        return x if gain is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * gain

    def heads(x: np.ndarray, turns: Any = 1, gain: np.ndarray | None = None) -> np.ndarray:
        """[heads, tokens, size]. RoPE is a product of complex numbers."""
        real, imaginary = np.split(norm(x.reshape(len(ids), -1, config.head_size), gain), 2, axis=-1)
        turned = np.repeat((real + 1j * imaginary) * turns, config.heads // real.shape[1], axis=1)
        return np.concatenate([turned.real, turned.imag], axis=-1).swapaxes(0, 1)

    amplitude, slowdowns = waves(config)
    periods = config.rope_base ** (np.arange(0, config.head_size, 2) / config.head_size) * slowdowns
    places = np.arange(len(ids))
    turns = amplitude * np.exp(1j * places[:, None, None] / periods)
    x, causal = params["embedding"][ids].astype(np.float64), np.where(places <= places[:, None], 0, -np.inf)
    for layer in range(config.layers):
        w = {name: own["kernel" if "kernel" in own else "gain"][layer] for name, own in params["blocks"].items()}
        h = norm(x, w["attention_norm"])
        q, k = (heads(h @ w[name], turns, w.get(f"{name}_norm")) for name in ("query", "key"))
        probabilities = softmax(q @ k.mT / config.head_size**0.5 + causal, axis=-1)
        mixed = (probabilities @ heads(h @ w["value"])).swapaxes(0, 1).reshape(len(ids), -1)
        x = x + norm(mixed, w.get("attention_sub_norm")) @ w["output"]
        gate, up = (norm(x, w["ffn_norm"]) @ w[name] for name in ("gate", "up"))
        gated = (gate * expit(gate) if config.activation == "silu" else np.maximum(gate, 0) ** 2) * up
        x = x + norm(gated, w.get("ffn_sub_norm")) @ w["down"]
    return norm(x, params["final_norm"]["gain"]) @ params["embedding" if config.tie_head else "head"].T


def first_difference(source: StoredModel, copy: StoredModel, table_type: str, weight_type: str) -> str | None:
    """The types are those of the tables, and of the projections' scales or float weights."""
    for name in [name for name, rules in MODEL_RULES.items() if rules.export == "stored" and name != "rope_scaling"]:
        ours, theirs = source.config.resolved[name], copy.config.resolved[name]
        if np.float32(ours) != np.float32(theirs) if isinstance(ours, float) else ours != theirs:
            return f"model.{name}"
    if not np.allclose(np.hstack(waves(source.config)), np.hstack(waves(copy.config)), rtol=1e-6, atol=0):
        return "model.rope_scaling"
    if (source.vocab_size, source.tokenizer.fingerprint) != (copy.vocab_size, copy.tokenizer.fingerprint):
        return "the tokenizer"
    for part in with_progress("Checking", [*parts(source.config, source.vocab_size)], "tensors"):
        if not _is_same(source, copy, part, table_type if part.kind == "table" else weight_type):
            return part.name if part.layer is None else f"{part.name} of layer {part.layer}"
    return None


def _is_same(source: StoredModel, copy: StoredModel, part: Part, kind: str) -> bool:
    if part.kind == "table":
        ranges = row_ranges(source.vocab_size)
        return all(_is_close(source.table(part.name, rows), copy.table(part.name, rows), kind) for rows in ranges)
    if part.kind == "gain" or part.layer is None:
        return _is_close(source.gain(part.layer, part.name), copy.gain(part.layer, part.name), "F32")
    ours, theirs = source.projection(part.layer, part.name), copy.projection(part.layer, part.name)
    if ours.ternary is None or theirs.ternary is None:
        return _is_close(effective_weights(ours), effective_weights(theirs), kind)
    (codes, scale), (read_codes, read_scale) = (map(np.atleast_2d, each.ternary or ()) for each in (ours, theirs))
    # From latent weights the scale is computed again, by a sum in another order.
    slack = _HALF_STEP + ROUNDING[kind] * scale if kind == "F16" else 1e-5 * scale
    if not np.array_equal(codes, read_codes):
        return False
    is_close = abs(scale - read_scale) <= slack
    return bool(is_close.all() or (is_close | ~by_scale(codes, is_close.shape).any(axis=1)).all())


def _is_close(ours: np.ndarray, theirs: np.ndarray, kind: str) -> bool:
    floor = {"F16": _HALF_STEP, "Q8_0": 127 * _HALF_STEP}.get(kind, 0.0)
    slack = ROUNDING[kind] * np.abs(ours).max(axis=-1, keepdims=True) + floor
    return bool((np.abs(np.asarray(ours, np.float32) - theirs) <= slack).all())
