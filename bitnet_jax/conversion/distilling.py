"""The last stage: the whole ternary model learns the teacher's cached predictions, in LoRA's passes.

Only the scales and the norms' gains are trained. The fitted codes cancel one another's errors, so flipping some by a
noisy gradient costs more than it gains: docs/conversion.md has the figures.
"""

import dataclasses
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from bitnet_jax.backends.attach import attach
from bitnet_jax.backends.choosing import Setting, choose_compute
from bitnet_jax.backends.placement import BATCH_AXES, Placement, make_mesh
from bitnet_jax.backends.tensors import layers_with, one_of_each_kind
from bitnet_jax.config import Config, TrainConfig
from bitnet_jax.conversion.blocks import OuterWeights
from bitnet_jax.conversion.layerwise import BATCH_TOKENS, storable_scales
from bitnet_jax.conversion.teacher import CachedKl, TaughtBatch, TaughtText
from bitnet_jax.conversion.work import WorkFolder
from bitnet_jax.core.model import Tree
from bitnet_jax.core.quant import Quantized
from bitnet_jax.lora.base import Base
from bitnet_jax.lora.identity import identity_of
from bitnet_jax.lora.passes import LayerwisePasses
from bitnet_jax.lora.streaming.sources import Resident
from bitnet_jax.system.devices import memory_limit
from bitnet_jax.weights.latent import from_codes
from bitnet_jax.weights.stored import Projection, StoredModel, block_params

log = logging.getLogger(__name__)

_RATES = {"scale": 5e-3, "gain": 2e-3}
"""Of their logarithms."""
_WARMUP_STEPS = 10
_SECONDS_BETWEEN_SAVES = 120
_CHECKPOINT = "distillation"


class Distillation:
    def __init__(self, fitted: StoredModel, text: TaughtText, work: WorkFolder, seed: int) -> None:
        """Each local device takes some rows of a step."""
        self._fitted, self._text, self._work, self._seed = fitted, text, work, seed
        devices = jax.local_devices()
        config = dataclasses.replace(fitted.config, context=text.context, document_mask=True)
        if config.experts:  # The student is to route as its teacher does, however unevenly.
            config = dataclasses.replace(config, balance_loss=0.0)
        rows = max(BATCH_TOKENS // (text.context * len(devices)), 1)
        self.step_tokens, self._rows = rows * len(devices) * text.context, rows * len(devices)
        self._placement = Placement(make_mesh(Config(train=TrainConfig(batch_size=self._rows)), devices), config)
        compute = choose_compute(config, "auto", Setting(devices, rows))
        if compute.precision == "float16":  # It would need a loss scale.
            compute = choose_compute(config, "float32", Setting(devices, rows))
        model = attach(config, fitted.vocab_size, compute, self._placement)
        self._passes = LayerwisePasses(model, _rescaled, CachedKl(Config()))

        def layer(index: int) -> Tree:
            params = block_params(
                config,
                index,
                lambda each: fitted.gain(index, each.name),
                lambda each: fitted.projection(index, each.name).frozen,
            )
            return self._placed(params)

        layers, tables = [*map(layer, range(config.layers))], self._placed(OuterWeights.of(fitted).variables)
        self._base = Base(identity_of(fitted, []), tables, Resident(layers), {}, layers.__getitem__)
        active_ffn = config.ffn * (config.experts_per_token if config.experts else 1) + (config.shared_ffn or 0)
        kept_bytes = config.layers * (4 * rows * text.context + config.width) * (8 * config.width + 4 * active_ffn)
        self._recompute = kept_bytes > (memory_limit(devices[0]) or 0) / 3

    def seconds_per_step(self) -> float:
        state, batch = self._first_state(), next(self._batches(self._text))
        for _ in range(2):  # The first compiles.
            began = time.monotonic()
            state, _ = jax.block_until_ready(self._step(state, batch, 0.0))
        return time.monotonic() - began

    def run(self, steps: int, until: int, corrections: TaughtText | None = None) -> StoredModel:
        """From the checkpoint `until` a step of the schedule's `steps`. Every other step takes any `corrections`."""
        state, done = self._restored()
        losses, saved_at = list[float](), (began := time.monotonic())
        texts = [self._batches(text, done) for text in (self._text, corrections) if text]
        for step, *batches in zip(range(done + 1, until + 1), *texts, strict=False):
            rate = min(step / _WARMUP_STEPS, 1 - (step - 1) / steps)
            state, loss = self._step(state, batches[step % len(batches)], rate)
            losses.append(float(loss))
            if step == until or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                arrays = {str(place): leaf for place, leaf in enumerate(jax.device_get(jax.tree.leaves(state)))}
                self._work.save(_CHECKPOINT, arrays | {"step": np.array(step)})
                left = ((saved_at := time.monotonic()) - began) / (step - done) * (steps - step) / 60
                log.info(f"Distilling, step {step:,}/{steps:,}: KL {np.mean(losses):.3f}, about {left:.0f} min left.")
                losses.clear()
        return self._merged(jax.device_get(state[0]))

    def _step(self, state: Any, batch: TaughtBatch, rate: float) -> tuple[Any, jax.Array]:
        token_weight = np.float32(1 / max(batch.targets[1].sum(), 1))
        inputs: Any = [(jax.device_put(batch, self._placement.sharding(BATCH_AXES)), None)]
        (loss, _), grads = self._passes.loss_and_gradients(self._base, state[0], inputs, token_weight, self._recompute)
        return _updated(state, grads, rate), loss

    def _batches(self, text: TaughtText, first_step: int = 0) -> Iterator[TaughtBatch]:
        """Shuffled within a part, and part by part, so that only one part is in memory."""

        def places() -> Iterator[tuple[int, np.ndarray]]:
            for epoch in itertools.count():
                rng = np.random.default_rng([self._seed, epoch])
                for part in rng.permutation(text.parts).tolist():
                    rows = rng.permutation(text.trained_rows(part))
                    steps = math.ceil(len(rows) / self._rows)
                    yield from ((part, own) for own in np.resize(rows, (steps, self._rows)))

        read = functools.lru_cache(maxsize=1)(text.read)
        return (read(part).rows(rows) for part, rows in itertools.islice(places(), first_step, None))

    def _first_state(self) -> Any:
        config, zeros = self._fitted.config, {}
        for layer in one_of_each_kind(config):
            for path, leaf in flatten_dict(self._base.read_layer(layer.index)).items():
                if path[-1] in ("rounded", "gain"):
                    shape = (leaf.scale if path[-1] == "rounded" else leaf).shape
                    zeros[_trained_path(path)] = jnp.zeros((len(layers_with(config, path[0])), *shape))
        params = {"blocks": unflatten_dict(zeros)}
        return self._placed((params, _ADAM.init(params)))

    def _restored(self) -> tuple[Any, int]:
        leaves, structure = jax.tree.flatten(state := self._first_state())
        if not self._work.has(_CHECKPOINT):
            return state, 0
        step = int(self._work.read(_CHECKPOINT, "step"))
        log.info(f"Distilling goes on from step {step:,}.")
        saved = (self._work.read(_CHECKPOINT, str(place)) for place in range(len(leaves)))
        return self._placed(jax.tree.unflatten(structure, map(jnp.array, saved))), step

    def _merged(self, params: Tree) -> StoredModel:
        flat = flatten_dict(params["blocks"], sep="/")

        def factor(layer: int, name: str, kind: str) -> Any:
            stack = flat.get(f"{name}/{kind}")
            return (
                np.float32(1) if stack is None else np.exp(stack[layers_with(self._fitted.config, name).index(layer)])
            )

        def projection(layer: int, name: str) -> Projection:
            codes_IO, scale_GO = self._fitted.projection(layer, name).frozen
            return from_codes(codes_IO, np.asarray(storable_scales(scale_GO * factor(layer, name, "scale"))))

        def gain(layer: int | None, name: str) -> np.ndarray:
            return self._fitted.gain(layer, name) * (1 if layer is None else factor(layer, name, "gain"))

        return dataclasses.replace(self._fitted, projection=projection, gain=gain)

    def _placed(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self._placement.sharding())


def _trained_path(path: tuple[str, ...]) -> tuple[str, ...]:
    return (*path[:-1], "scale") if path[-1] == "rounded" else path


def _rescaled(weights: Tree, log_factors: Tree, _: Any) -> Tree:
    factors, params = flatten_dict(jax.tree.map(jnp.exp, log_factors["blocks"])), {}
    for path, leaf in flatten_dict(weights).items():
        if path[-1] == "rounded":
            scaled = leaf._replace(scale=leaf.scale * factors[_trained_path(path)])
            # The kernel takes the matmul's gradient to the scales. Checkpointed, it keeps the codes as int8.
            params[*path[:-1], "kernel"] = jax.checkpoint(Quantized.dequantize)(scaled)
            params[path] = scaled._replace(scale=jax.lax.stop_gradient(scaled.scale))
        else:
            params[path] = leaf * factors.get(path, 1)
    return unflatten_dict(params)


_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(0.9, 0.95, eps=1e-12))


@functools.partial(jax.jit, donate_argnums=0)
def _updated(state: Any, grads: Tree, rate: float) -> Any:
    directions, moments = _ADAM.update(grads, state[1])
    steps = jax.tree.map_with_path(lambda path, each: -rate * _RATES[path[-1].key] * each, directions)
    return optax.apply_updates(state[0], steps), moments
