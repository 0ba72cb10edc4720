"""Which few projections get four bits. They are chosen by name, as LoRA and streaming need layers that are alike."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

from bitnet_jax.backends.tensors import block_tensors, one_of_each_kind, projection_shapes
from bitnet_jax.config import ModelConfig
from bitnet_jax.conversion.blocks import BlockWeights, OuterWeights
from bitnet_jax.conversion.fitting import fit_block
from bitnet_jax.conversion.layerwise import Calibration, block_runner
from bitnet_jax.conversion.tuning import median_error
from bitnet_jax.core.model import layer_at
from bitnet_jax.formats.gguf.container import TYPES
from bitnet_jax.weights.latent import effective_weights
from bitnet_jax.weights.stored import Projection, StoredModel

log = logging.getLogger(__name__)

_MOST_BITS, _TERNARY_BITS, _WIDE_BITS = 2.6, 2.25, 4.5
"""A weight of the blocks, in GGUF: on average, as Q2_0 and as Q4_0."""
_TRIAL_BATCHES = 4


def affordable(config: ModelConfig) -> list[tuple[str, ...]]:
    """Each set of projections that Q4_0 can hold, within the limit on bits. The first is empty."""
    shapes = projection_shapes(config)
    sizes = {tensor.name: tensor.size for tensor in block_tensors(config, "projection")}
    room = sum(sizes.values()) * (_MOST_BITS - _TERNARY_BITS) / (_WIDE_BITS - _TERNARY_BITS)
    names = [name for name, shape in shapes.items() if not (config.scale_group or shape[-2]) % TYPES["Q4_0"].values]
    sets = (each for count in range(len(names) + 1) for each in itertools.combinations(names, count))
    return [each for each in sets if sum(map(sizes.__getitem__, each)) <= room]


def choose_wide(source: StoredModel, config: ModelConfig, text: Calibration) -> tuple[str, ...]:
    """Two blocks of each kind are fitted with each candidate wide in turn. The set that cuts their error most wins."""
    if len(sets := affordable(config)) == 1:
        return ()
    gains = dict.fromkeys((each[0] for each in sets if len(each) == 1), 0.0)
    runner, outer = block_runner(config, source.vocab_size, text.fitted[0]), OuterWeights.of(source)
    states = [runner.embed(outer, batch) for batch in (text.held_out[0], *text.fitted[:_TRIAL_BATCHES])]
    kinds = [layer_at(config, layer).kind for layer in range(config.layers)]
    tried = dict[int, float]()  # Each with its share of the layers.
    for first in one_of_each_kind(config):
        alike = [layer for layer, kind in enumerate(kinds) if kind == first.kind]
        own = {alike[len(alike) // 3], alike[2 * len(alike) // 3]}
        tried |= dict.fromkeys(own, len(alike) / config.layers / len(own))
    for layer in range(max(tried) + 1):
        floats, at = BlockWeights.of(source, layer), layer_at(config, layer)
        held_out, *fitted = (hidden._replace(layer=at) for hidden in states)
        states = [runner(floats, hidden) for hidden in (held_out, *fitted)]
        if layer in tried:
            names = [name for name in gains if name in floats.matrices]
            plain, *widened = (
                median_error([runner(fit_block(runner, floats, fitted, fitted, wide)[0], held_out)], states[:1])
                for wide in ((), *zip(names))
            )
            for name, error in zip(names, widened, strict=True):
                gains[name] += (1 - error / plain if plain else 0) * tried[layer]
    best = max(sets, key=lambda each: sum(map(gains.__getitem__, each)))
    shares = ", ".join(f"{name} {gain:.0%}" for name, gain in gains.items())
    log.info(f"Four bits take this much from a block's error: {shares}. Chosen: {' and '.join(best) or 'none'}.")
    return best


def with_wide_as_floats(model: StoredModel, wide: Sequence[str]) -> StoredModel:
    """A model has one grid, so to all other code these are float. GGUF's writer finds that Q4_0 holds them exactly."""

    def projection(layer: int, name: str) -> Projection:
        own = model.projection(layer, name)
        return Projection(effective_weights(own), None) if name in wide else own

    config = dataclasses.replace(model.config, float_projections=tuple(wide))
    return dataclasses.replace(model, config=config, projection=projection)
