"""The float model writes rows of text, and its predictions are cached in the same pass.

Teacher and student share a frozen head. The cross-entropy between their predictions is then logsumexp(logits) less
hidden . (the head's mean row under the teacher). So that one vector stands for the teacher's whole distribution.
"""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitnet_jax.conversion.own_text import OwnText, Script
from bitnet_jax.conversion.work import WorkFolder
from bitnet_jax.core.model import Tree
from bitnet_jax.core.objectives import Batch, Head, Metrics, Objective
from bitnet_jax.core.quant import Quantizer
from bitnet_jax.data.batch import starts_of
from bitnet_jax.errors import BitnetError
from bitnet_jax.inference.decoder import Chunk, Decoder
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.inference.sampling import Sampler
from bitnet_jax.weights.latent import effective_weights, from_latent
from bitnet_jax.weights.stored import Projection, StoredModel

log = logging.getLogger(__name__)

_PROBE_TOKENS = 128
_LARGEST_INT8_KL = 0.05


class TaughtBatch(NamedTuple):
    """A Batch with the teacher's prediction of each target."""

    tokens: Any
    loss_weights: Any
    document_starts: Any
    mean_row_BTD: Any
    entropy_BT: Any

    @property
    def inputs(self) -> tuple[Any, Any]:
        return self.text.inputs

    @property
    def targets(self) -> tuple[Any, Any]:
        return self.text.targets

    @property
    def text(self) -> Batch:
        return Batch(*self[:3])

    def rows(self, which: Any) -> "TaughtBatch":
        return TaughtBatch(*(field[which] for field in self))


class TaughtText(NamedTuple):
    """In parts, on the disk."""

    work: WorkFolder
    parts: int
    part_rows: int
    context: int
    held_out_rows: int
    name: str = "text"

    def trained_rows(self, part: int) -> np.ndarray:
        return np.arange(0 if part else self.held_out_rows, self.part_rows)

    def has(self, part: int) -> bool:
        return self.work.has(f"{self.name}-{part}")

    def save(self, part: int, batch: TaughtBatch) -> None:
        self.work.save(f"{self.name}-{part}", batch._asdict())

    def read(self, part: int) -> TaughtBatch:
        return TaughtBatch(*(self.work.read(f"{self.name}-{part}", field) for field in TaughtBatch._fields))


class CachedKl(Objective):
    """KL(teacher || student)."""

    def loss(self, hidden_BTD: jax.Array, head: Head, batch: Any) -> tuple[jax.Array, Metrics]:
        targets_BT, weights_BT = batch.targets
        gap_BT = (hidden_BTD * (head.table_VD[targets_BT] - batch.mean_row_BTD)).sum(-1) - batch.entropy_BT
        return head.cross_entropy(hidden_BTD, targets_BT, weights_BT)[0] + (weights_BT * gap_BT).sum(), {}


class Teacher(NamedTuple):
    model: LanguageModel
    head_VD: jax.Array

    @staticmethod
    def of(source: StoredModel) -> "Teacher":
        """On a CPU, int8 weights and activations write twice as fast. They are used if the logits barely change."""
        head_VD = jnp.asarray(source.table("embedding" if source.config.tie_head else "head", slice(None)))
        floats = Teacher(pack_model(source, device := jax.local_devices()[0]), head_VD)
        if device.platform != "cpu":
            return floats
        int8, rng = pack_model(_in_int8(source), device, head="bfloat16"), np.random.default_rng(0)
        probe = write_rows(floats, [OwnText(floats.model).script(rng)], min(_PROBE_TOKENS, source.config.context), rng)
        wanted_TV, found_TV = (jax.nn.log_softmax(each.logits(probe.tokens[0, :-1])) for each in (floats.model, int8))
        is_close = (kl := (jnp.exp(wanted_TV) * (wanted_TV - found_TV)).sum(-1).mean()) <= _LARGEST_INT8_KL
        log.info(f"In int8 the teacher has a KL of {kl:.3f}, so it runs in {'int8' if is_close else 'floats'}.")
        return Teacher(int8, head_VD) if is_close else floats


def _in_int8(source: StoredModel) -> StoredModel:
    config = dataclasses.replace(source.config, weights="ternary", quantizer="eight_bit", per_channel=True)

    def projection(layer: int, name: str) -> Projection:
        return from_latent(effective_weights(source.projection(layer, name)), Quantizer.of(config))

    return dataclasses.replace(source, config=config, projection=projection)


def write_rows(writer: Teacher, scripts: Sequence[Script], context: int, rng: np.random.Generator) -> TaughtBatch:
    """A row for each script. All rows advance a token at a time, so a prompt needs no prefill."""
    teacher, head_VD = writer
    model = teacher.decoder.model.clone(config=dataclasses.replace(teacher.config, document_mask=True))
    decoder, rows = dataclasses.replace(teacher.decoder, model=model), len(scripts)
    caches, columns, predictions = decoder.empty_caches(rows, context), [[next(each) for each in scripts]], []
    start_B, ones_B = np.zeros(rows, np.int32), np.ones(rows, np.int32)
    for place in range(context):
        tokens_B, _, opens_B, temperature_B = map(np.array, zip(*columns[-1], strict=True))
        start_B = np.where(opens_B, np.int32(place), start_B)
        chunk = Chunk(np.int32(tokens_B)[:, None], start_B[:, None], place * ones_B, ones_B)
        hidden_B1D, caches = decoder.read(teacher.weights, chunk, caches)
        found = _predict(decoder, teacher.weights, head_VD, hidden_B1D[:, 0], temperature_B, rng.random(rows))
        samples_B, *prediction = jax.device_get(found)
        if (samples_B < 0).any():
            raise BitnetError("The float model's logits aren't finite. Check that it can generate text.")
        columns.append([script.send(sample) for script, sample in zip(scripts, samples_B.tolist(), strict=True)])
        predictions.append(prediction)
    tokens, weights, opens, _ = np.array(columns).T
    means, entropies = (np.stack(each, axis=1) for each in zip(*predictions, strict=True))
    return TaughtBatch(np.int32(tokens), np.float32(weights), starts_of(opens > 0), means, entropies)


@partial(jax.jit, static_argnums=0)
def _predict(
    decoder: Decoder, weights: Tree, head_VD: jax.Array, hidden_BD: jax.Array, temperature_B: Any, draws_B: Any
) -> Any:
    logits_BV = decoder.logits(weights, hidden_BD)
    shifted_BV = logits_BV - logits_BV.max(-1, keepdims=True)
    total_B1 = (odds_BV := jnp.exp(shifted_BV)).sum(-1, keepdims=True)
    mean_row_BD = jnp.matmul(odds_BV, head_VD, precision="highest") / total_B1
    entropy_B = (jnp.log(total_B1) - (odds_BV * shifted_BV).sum(-1, keepdims=True) / total_B1)[:, 0]
    tempered_BV = logits_BV[:, : decoder.writable_tokens] / temperature_B[:, None]
    samples_B = decoder.sample(decoder.specialized(Sampler.of()), tempered_BV, draws_B)
    return samples_B, jnp.float16(mean_row_BD), entropy_B
