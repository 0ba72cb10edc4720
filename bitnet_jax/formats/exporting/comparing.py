"""Comparing an export, read back, with its source."""

import numpy as np

from bitnet_jax.formats.exporting.target import waves
from bitnet_jax.formats.names import Part, parts
from bitnet_jax.system.console import with_progress
from bitnet_jax.weights.latent import by_scale, effective_weights
from bitnet_jax.weights.stored import StoredModel, row_ranges

# Each type's largest rounding error, relative to the largest value in the row.
ROUNDING = {"F32": 0.0, "F16": 2.0**-11, "BF16": 2.0**-8, "Q8_0": 0.51 / 127}
_HALF_STEP = 2.0**-24  # between the smallest float16 values
_SETTINGS = """width layers heads kv_head_count ffn context activation weights tie_head sub_norms document_mask
    rope_base norm_eps per_channel scale_group float_layers float_projections head_dim qk_norm activation_bits"""


def first_difference(source: StoredModel, copy: StoredModel, table_type: str, weight_type: str) -> str | None:
    """The types are those of the tables, and of the projections' scales or float weights."""
    for name in _SETTINGS.split():
        ours, theirs = getattr(source.config, name), getattr(copy.config, name)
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
