"""A stored model as the start of more training: its latent weights, and rows for the tokens that a template adds."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np

from bitnet_jax.backends.tensors import quantized_names
from bitnet_jax.config import ModelConfig
from bitnet_jax.config.schema import QUANTIZATION_SETTINGS
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.data.rendering.conventions import with_template_of
from bitnet_jax.data.tokenizer_loading import with_chat_template
from bitnet_jax.errors import InputError
from bitnet_jax.weights.latent import effective_weights, from_latent, latent_weights
from bitnet_jax.weights.stored import StoredModel, row_ranges

log = logging.getLogger(__name__)

_NOTABLE_CHANGE = 1e-3


def inherited_quantization(source: ModelConfig, given: dict[str, Any]) -> dict[str, Any]:
    """The source's settings, but for those that the `given` ones would leave without a use."""
    settings = {name: getattr(source, name) for name in QUANTIZATION_SETTINGS}
    if given.get("model.weights") == "float":
        return {name: getattr(ModelConfig, name) for name in settings}
    if given.get("model.per_channel") or given.get("model.scale_group"):
        settings |= {"per_channel": False, "scale_group": None}
    is_same = given.get("model.quantizer", source.quantizer) == source.quantizer
    return settings if is_same else settings | {"quantizer_options": ()}


def first_weights(source: StoredModel, config: ModelConfig, layer: int, name: str) -> np.ndarray:
    projection = source.projection(layer, name)
    if config.is_float(layer, name):  # A ternary model's latent weights, used as they are, would be another model.
        return effective_weights(projection)
    latent = latent_weights(projection)
    is_first = name == quantized_names(config)[0] and all(map(config.is_float, range(layer)))
    if is_first and projection.latent is None:
        before, after = map(effective_weights, (projection, from_latent(latent, Quantizer.of(config))))
        if (change := np.linalg.norm(after - before) / np.maximum(np.linalg.norm(before), 1e-30)) > _NOTABLE_CHANGE:
            log.warning(
                "The source holds only codes and scales, and this run's quantizer doesn't find the same ones again: "
                "the first projection changes by %.2g%%.",
                100 * change,
            )
    return latent


def shares_learned(source: ModelConfig, config: ModelConfig, name: str) -> bool:
    """Whether what the source's quantizer learned for a projection also suits this run's."""
    ours, theirs = (Quantizer(each.quantizer, each.per_channel, each.scale_group) for each in (config, source))
    return ours == theirs and name in quantized_names(source)


def with_template(source: StoredModel, name: str | None, is_frozen: bool) -> StoredModel:
    """A new token takes a spare row if there is one. It starts as the mean token, which disturbs predictions least."""
    if name is None:
        return source
    tokenizer, known = with_chat_template(source.tokenizer, name), source.tokenizer.vocab_size
    model = dataclasses.replace(
        source, tokenizer=tokenizer, conventions=with_template_of(tokenizer, source.conventions)
    )
    if not (added := ", ".join(tokenizer.added_tokens[len(source.tokenizer.added_tokens) :])):
        return model
    if is_frozen:
        raise InputError(
            f"tokenizer.chat_template={name} needs the tokens {added}, which {source.origin} lacks, and LoRA can't "
            "learn new ones. Set tokenizer.chat_template=plain, or tune the whole model."
        )
    log.info("The chat template adds the tokens %s.", added)
    size = max(source.vocab_size, tokenizer.vocab_size)

    @functools.cache
    def mean_row(table: str) -> np.ndarray:
        return np.sum([source.table(table, rows).sum(0, np.float64) for rows in row_ranges(known)], axis=0) / known

    def grown(table: str, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(size)
        values = np.empty((stop - start, source.config.width), np.float32)
        if (old := min(stop, source.vocab_size) - start) > 0:
            values[:old] = source.table(table, slice(start, start + old))
        values[max(known - start, 0) : max(tokenizer.vocab_size - start, 0)] = mean_row(table)
        return values

    return dataclasses.replace(model, vocab_size=size, table=grown, table_group=None, stamp=None)
