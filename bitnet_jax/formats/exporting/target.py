"""An export's two checks: the code must compute what transformers and llama.cpp do, and the file must read back."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bitnet_jax.backends.checking import ROW_SCALES, TOLERANCE, draw, tie_free_rows
from bitnet_jax.backends.routes import SEEDS, VOCABULARY, is_sensitive, probe, probe_config
from bitnet_jax.backends.tensors import attention_windows, projection_shapes
from bitnet_jax.config import LoraConfig, ModelConfig
from bitnet_jax.config.architecture import FULL_ATTENTION, LINEAR_ATTENTION, sign_bytes
from bitnet_jax.config.schema import MODEL_RULES
from bitnet_jax.core.model import Arithmetic, BitLinear, Transformer
from bitnet_jax.core.quant import Quantized
from bitnet_jax.errors import InputError
from bitnet_jax.formats.architectures import architecture_of
from bitnet_jax.formats.exporting import reference
from bitnet_jax.formats.exporting.reference import waves
from bitnet_jax.formats.names import Part, parts, unnamed_tensors
from bitnet_jax.lora.adapters import as_params, scaled_pairs
from bitnet_jax.system.console import with_progress
from bitnet_jax.weights.latent import by_scale, effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel, row_ranges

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
    if others := sorted(set(config.layer_types) - {FULL_ATTENTION, LINEAR_ATTENTION}):
        return [f"The other program has no layer type {others[0]}. bitnet_jax itself loads the run as it is."]
    stacked = [name for name, shape in projection_shapes(config).items() if len(shape) > 2 and not config.experts]
    if added := unnamed_tensors(config) + [f"the experts of {name}" for name in stacked]:
        return [f"The other program has no place for {', '.join(added)}. {_FIX}"]
    reasons = []
    if not _has_standard_blocks(config):
        reasons.append(f"The model's code doesn't compute {architecture_of(config).title}'s logits. {_FIX}")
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
    forward = jax.jit(lambda params, ids_BT: model.apply({"params": params}, ids_BT)[0])

    def is_standard(seed: int) -> bool:
        try:
            params, ids_BT = probe(model, seed)
            params["embedding"] *= np.tile(ROW_SCALES, 2)[:, None]  # So that a changed epsilon, clip or cap shows.
            expected = reference.logits(model.config, params, ids_BT[0])
        except (KeyError, TypeError, ValueError, IndexError):  # A tensor is gone, or has another shape.
            return False
        return _agree(forward, expected, params, ids_BT)

    return any(map(is_standard, range(SEEDS if is_sensitive(config) else 1)))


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


def first_difference(source: StoredModel, copy: StoredModel, table_type: str, weight_type: str) -> str | None:
    """The types are those of the tables, and of the projections' scales or float weights."""

    def described(config: ModelConfig) -> dict[str, Any]:
        signs = [sign_bytes(config, width) for width in sorted(config.input_widths)]
        return config.resolved | {"rope_scaling": None, "rope_fraction": config.rope_size, "rotation_signs": signs}

    for name in [name for name, rules in MODEL_RULES.items() if rules.export == "stored"]:
        ours, theirs = described(source.config)[name], described(copy.config)[name]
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
        # Qwen3.5's gains are stored less 1, and its decay rates without their logarithm.
        slack = 2.0**-22 * architecture_of(source.config).has_offset_norms
        return np.allclose(source.gain(part.layer, part.name), copy.gain(part.layer, part.name), slack, slack)
    matrices = (each.projection(part.layer, part.name).matrices for each in (source, copy))
    return all(_is_same_matrix(ours, theirs, kind) for ours, theirs in zip(*matrices, strict=True))


def _is_same_matrix(ours: Projection, theirs: Projection, kind: str) -> bool:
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
