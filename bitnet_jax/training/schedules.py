"""The learning rate, the weight decay and the share of quantization at each step."""

import jax
import jax.numpy as jnp
import optax

from bitnet_jax.config import Config, OptimizerConfig, TrainConfig

MAX_DEFAULT_WARMUP = 2000
DEFAULT_DECAY_FRACTION = 0.3
SECOND_STAGE_RATE = 2 / 3


def warmup_steps(config: OptimizerConfig, total_steps: int) -> int:
    return min(total_steps // 20, MAX_DEFAULT_WARMUP) if config.warmup_steps is None else config.warmup_steps


def make_schedule(config: OptimizerConfig, total_steps: int) -> optax.Schedule:
    """The rate of the update that follows `step` finished ones."""
    peak, warmup = config.lr, warmup_steps(config, total_steps)
    final, remaining = peak * config.final_lr_fraction, max(total_steps - warmup, 1)
    linear = optax.linear_schedule(peak, final, remaining)
    falling = min(max(round((config.decay_fraction or DEFAULT_DECAY_FRACTION) * total_steps), 1), remaining)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, remaining, config.final_lr_fraction),
        "linear": linear,
        "constant": optax.constant_schedule(peak),
        "wsd": optax.linear_schedule(peak, final, falling, transition_begin=remaining - falling),
        "two_stage": lambda step: linear(step) * jnp.where(step + warmup < total_steps // 2, 1, SECOND_STAGE_RATE),
    }[config.schedule]
    # The ramp starts above zero, so that the first batch isn't wasted.
    rising = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rising, after_warmup], [warmup])


def weight_decay_at(config: OptimizerConfig, total_steps: int, step: jax.Array) -> jax.Array | float:
    """BitNet's second stage has none."""
    return config.weight_decay * (step < total_steps // 2) if config.schedule == "two_stage" else config.weight_decay


def steps_until_ternary(config: Config) -> int:
    return config.train.float_steps + config.train.ramp_steps if config.model.weights == "ternary" else 0


def ternary_share(config: TrainConfig, step: jax.Array) -> jax.Array:
    """0 for the float steps, then rising evenly over the ramp to 1."""
    return jnp.clip((step + 1 - config.float_steps) / (config.ramp_steps + 1), 0, 1)
