"""The losses: cross-entropy, distillation, DPO and GRPO. docs/objectives.md shows how to add more."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from bitnet_jax.config import Config
from bitnet_jax.config.plugins import Registry

Metrics = dict[str, Any]


class Batch(NamedTuple):
    """Each field is [..., context + 1]. `advantages` is GRPO's, or in pairs 1 for chosen and -1 for rejected."""

    tokens: Any
    loss_weights: Any
    document_starts: Any
    advantages: Any = None
    reference_nll: Any = None

    def map(self, change: Callable[..., Any]) -> "Batch":
        return Batch(*(None if field is None else change(field) for field in self))

    @property
    def inputs(self) -> tuple[Any, Any]:
        return self.tokens[..., :-1], self.document_starts[..., :-1]

    @property
    def targets(self) -> tuple[Any, Any]:
        return self.tokens[..., 1:], self.loss_weights[..., 1:]


def token_nll(logits: jax.Array, targets: jax.Array) -> jax.Array:
    # A masked sum, not a gather: its gradient needs no scatter, and it shards over the vocabulary.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(-1)


@dataclass(frozen=True)
class Head:
    """The output layer. Its losses go a chunk at a time, as a batch's logits would take more memory than the model."""

    table_VD: Any
    logits_of: Callable[[jax.Array, Any], jax.Array]
    max_logits: int = 1 << 25
    segment_sum: Callable[..., jax.Array] = jax.ops.segment_sum

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.logits_of(hidden, self.table_VD)

    def cross_entropy(self, hidden_BTD: jax.Array, targets_BT: Any, weights_BT: Any) -> tuple[jax.Array, jax.Array]:
        """The weighted sum of the targets' NLL, and each target's NLL."""
        return self.weighted_sum(token_nll, hidden_BTD, targets_BT, weights_BT)

    def weighted_sum(self, loss_of: Any, hidden_BTD: jax.Array, others: Any, weights_BT: Any) -> tuple[Any, Any]:
        """The same for any `loss_of(logits [B, T, V], others [B, T, ...])`. Only the sum has a gradient."""
        (rows, length), whole = weights_BT.shape, (hidden_BTD, others, weights_BT)
        most = self.max_logits // (rows * self.table_VD.shape[0])
        count = next((n for n in range(1, length) if length % n == 0 and length // n <= most), length)
        chunks = jax.tree.map(lambda x: x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1), whole)
        total, losses = self.sum_chunks(lambda x, w, own: loss_of(self.logits_of(x, w), own), self.table_VD, *chunks)
        return total, losses.swapaxes(0, 1).reshape(rows, length)

    def sum_chunks(self, loss_of: Any, table: Any, hidden: jax.Array, others: Any, weights: jax.Array) -> Any:
        losses = jax.lax.map(jax.checkpoint(lambda chunk: loss_of(chunk[0], table, chunk[1])), (hidden, others))
        return (losses * jax.lax.stop_gradient(weights)).sum(), jax.lax.stop_gradient(losses)

    def loss_from_token_nll(self, loss_of: Any, hidden_BTD: jax.Array, batch: Batch) -> tuple[jax.Array, Metrics]:
        """`loss_of(nll_BT)`, by the chain rule: dLoss/dNLL becomes the token weights of the chunked cross-entropy."""
        frozen = replace(self, table_VD=jax.lax.stop_gradient(self.table_VD))
        _, nll_BT = frozen.cross_entropy(jax.lax.stop_gradient(hidden_BTD), *batch.targets)
        (loss, metrics), d_nll_BT = jax.value_and_grad(loss_of, has_aux=True)(nll_BT)
        weighted, _ = self.cross_entropy(hidden_BTD, batch.targets[0], d_nll_BT)
        return loss + (weighted - jax.lax.stop_gradient(weighted)), metrics


def kl(ours: tuple[jax.Array, Head], theirs: tuple[jax.Array, Head], weights_BT: Any, temperature: float) -> Any:
    """For distillation: KL(teacher || student) of the softened predictions, summed over the tokens."""

    def of_tokens(logits: jax.Array, their_hidden: jax.Array) -> jax.Array:
        student, teacher = (jax.nn.log_softmax(each / temperature) for each in (logits, theirs[1].logits(their_hidden)))
        return (jnp.exp(teacher) * (teacher - student)).sum(-1)

    return ours[1].weighted_sum(of_tokens, ours[0], theirs[0], weights_BT)[0]


class Answer(NamedTuple):
    """Sums over an answer's tokens. Each field is an array, with an element for each example."""

    nll: Any
    tokens: Any
    reference_nll: Any = None


@dataclass(frozen=True)
class Objective:
    """The cross-entropy of the next token. A subclass overrides what it does differently."""

    config: Config
    data: ClassVar[str] = "text"
    """Or "pairs" of a chosen and a rejected answer, or "prompts", whose answers the model samples."""
    learning_rates: ClassVar[dict[str, float]] = {"ternary": 3e-3, "float": 1e-3, "lora": 1e-2, "float_lora": 1e-2}
    """AdamW's defaults for tuning a model of the quick start's size."""
    adam_update_rms: ClassVar[float] = 0.2

    @property
    def needs_reference(self) -> bool:
        return False

    def loss(self, hidden_BTD: jax.Array, head: Head, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The loss, summed with the batch's weights, and any metrics, as means."""
        return head.cross_entropy(hidden_BTD, *batch.targets)[0], {}

    def validate(self, *answers: Any) -> Metrics:
        """Each example's `val_loss`, which chooses the best checkpoint, and any other metrics."""
        return {"val_loss": answers[0].nll / answers[0].tokens}


class PairObjective(Objective):
    data = "pairs"
    learning_rates: ClassVar = {"ternary": 3e-5, "float": 1.5e-5, "lora": 2e-4, "float_lora": 2e-4}
    adam_update_rms = 0.5  # Its gradient keeps its direction from step to step.

    def pair_loss(self, chosen: Answer, rejected: Answer) -> tuple[jax.Array, Metrics]:
        """Each pair's loss and metrics."""
        raise NotImplementedError

    def loss(self, hidden_BTD: jax.Array, head: Head, batch: Batch) -> tuple[jax.Array, Metrics]:
        weights_BT, sides_BT = batch.targets[1], batch.advantages[:, 1:]
        pair_BT = jnp.cumsum(sides_BT > batch.advantages[:, :-1], axis=1)  # A pair starts where -1 turns to 1.
        by_pair = partial(jax.vmap(partial(head.segment_sum, num_segments=pair_BT.shape[1])), segment_ids=pair_BT)
        counts = by_pair(weights_BT)  # A pair's weights add up to 1. Most segments hold no pair.

        def loss_of(nll_BT: jax.Array) -> tuple[jax.Array, Metrics]:
            def answer(side: int) -> Answer:
                fields = nll_BT, 1.0, batch.reference_nll[:, 1:] if self.needs_reference else None
                sums = jax.tree.map(lambda x: by_pair(jnp.where(weights_BT * sides_BT * side > 0, x, 0)), fields)
                return Answer(*jax.tree.map(lambda x: jnp.where(counts > 0, x, 1), sums))

            loss, metrics = jax.tree.map(lambda x: (counts * x).sum(), self.pair_loss(answer(1), answer(-1)))
            return loss, {name: total / counts.sum() for name, total in metrics.items()}

        return head.loss_from_token_nll(loss_of, hidden_BTD, batch)

    def validate(self, *answers: Answer) -> Metrics:
        loss, metrics = self.pair_loss(*answers)
        return {"val_loss": loss} | {f"val_{name}": values for name, values in metrics.items()}


class Dpo(PairObjective):
    needs_reference = True

    def pair_loss(self, chosen: Answer, rejected: Answer) -> tuple[jax.Array, Metrics]:
        won, lost = (self.config.dpo.beta * (each.reference_nll - each.nll) for each in (chosen, rejected))
        return -jax.nn.log_sigmoid(won - lost), {"accuracy": won > lost, "chosen_reward": won, "rejected_reward": lost}


class Grpo(Objective):
    data = "prompts"
    learning_rates: ClassVar = {"ternary": 2e-4, "float": 1e-4, "lora": 1e-3, "float_lora": 5e-4}

    @property
    def needs_reference(self) -> bool:
        return bool(self.config.grpo.kl)

    def loss(self, hidden_BTD: jax.Array, head: Head, batch: Batch) -> tuple[jax.Array, Metrics]:
        """The samples come from these very weights, so the policy ratio is 1 and needs no clipping."""

        def loss_of(nll_BT: jax.Array) -> tuple[jax.Array, Metrics]:
            weights_BT, costs_BT = batch.targets[1], -batch.advantages[:, 1:]
            if self.needs_reference:
                log_ratio_BT = jnp.where(weights_BT > 0, nll_BT - batch.reference_nll[:, 1:], 0)
                costs_BT += self.config.grpo.kl * (jnp.expm1(log_ratio_BT) - log_ratio_BT)
            return (jnp.exp(jax.lax.stop_gradient(nll_BT) - nll_BT) * costs_BT * weights_BT).sum(), {}

        return head.loss_from_token_nll(loss_of, hidden_BTD, batch)

    def validate(self, *rewards: Any) -> Metrics:
        return {"val_loss": -rewards[0], "val_reward": rewards[0]}


OBJECTIVES = Registry("train.objective", "register_objective", Dpo, Grpo, next_token=Objective)
register_objective = OBJECTIVES.add
