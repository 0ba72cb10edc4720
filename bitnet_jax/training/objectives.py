"""From `train.objective` to its record: the settings that suit it, and the optimizer's defaults for a tune."""

import math
from typing import Any

import jax

from bitnet_jax.config import Config, DataConfig, OptimizerConfig
from bitnet_jax.config.schema import TUNING_KEYS
from bitnet_jax.core.objectives import OBJECTIVES, Dpo, Objective
from bitnet_jax.errors import InputError
from bitnet_jax.migrations.records import STORED_FORMS
from bitnet_jax.training.rewards import REWARDS

REFERENCE_WEIGHTS = 1_310_720
"""In the quick start's projections. Above that, a learning rate falls with the square root of the model's size."""
_TERNARY_LORA_FACTORS = {"text": 2.5, "pairs": 2}
"""For Muon. AdamW does worse with them."""
_PAIR_STEPS = 200
"""DPO has no minimum, and Adam goes on at full speed as its gradient vanishes. So a longer run takes smaller steps."""


def objective_of(config: Config) -> Objective:
    cls: Any = OBJECTIVES.named(name := config.train.objective)
    if not (isinstance(cls, type) and issubclass(cls, Objective) and cls.data in STORED_FORMS):
        raise InputError(
            f"The objective {name} must be a subclass of bitnet_jax.Objective, whose `data` is text, pairs or prompts."
        )
    return cls(config)


def rows_per_step(config: Config) -> int:
    """How many of the data's rows a step takes. Each prompt becomes several sequences."""
    return config.train.batch_size // (config.grpo.samples if objective_of(config).data == "prompts" else 1)


def check_objective(config: Config) -> None:
    objective, train, data, grpo = objective_of(config), config.train, config.data, config.grpo
    is_sampled = objective.data == "prompts"
    for name, is_unused in (("dpo", not isinstance(objective, Dpo)), ("grpo", not is_sampled)):
        for key, value in vars(getattr(config, name)).items():
            if is_unused and value != getattr(getattr(Config, name), key):
                raise InputError(f"{name}.{key} has no effect without train.objective={name}. Set that, or remove it.")
    sources: list[Any] = [data, *(each for each in (*data.train, *data.validation) if not isinstance(each, str))]
    for key in ("chosen_key", "rejected_key") * (objective.data != "pairs"):
        if any(getattr(each, key) not in (None, getattr(DataConfig, key)) for each in sources):
            raise InputError(f"data.{key} has no effect without train.objective=dpo. Set that, or remove it.")
    if objective.data == "text":
        if objective.needs_reference:
            raise InputError(f"The objective {train.objective} takes text, and only pairs and prompts get a reference.")
        return
    if not config.model.init_from:
        raise InputError(f"train.objective={train.objective} tunes a trained model. Name a MODEL in model.init_from.")
    unsuited = {
        "distill.teacher": config.distill.teacher,
        "train.float_steps": train.float_steps,
        "train.ramp_steps": train.ramp_steps,
        "train.convert": train.convert,
        "model.dropout": config.model.dropout,
        "data.packing=legacy": data.packing == "legacy",
        "data.text_key beside data.prompt_key": any(
            (each.prompt_key or data.prompt_key) and (each.text_key or data.text_key) != DataConfig.text_key
            for each in sources
        ),
        "streaming.tier": is_sampled and config.streaming.tier != "resident",
    }
    for key in filter(unsuited.get, unsuited):
        raise InputError(f"{key} doesn't work with train.objective={train.objective}. Restore its default.")
    if not is_sampled:
        return
    if not grpo.reward:
        raise InputError("GRPO needs grpo.reward: exact_answer, or a function with @bitnet_jax.register_reward.")
    REWARDS.named(grpo.reward)
    if train.batch_size % grpo.samples:
        raise InputError(
            f"grpo.samples ({grpo.samples}) must divide train.batch_size ({train.batch_size}), which counts answers."
        )
    if jax.process_count() > 1:
        raise InputError("GRPO runs on one host. Set distributed.mode=off.")


def tuning_defaults(config: Config, given: dict[str, Any], projection_weights: int) -> dict[str, Any]:
    """A value for each of TUNING_KEYS that isn't `given`. docs/finetuning.md has the ablations that chose them."""
    objective, rank, weights = objective_of(config), config.lora.rank, config.model.weights
    lr = objective.learning_rates[("float_lora" if weights == "float" else "lora") if rank else weights]
    lr *= min(math.sqrt(REFERENCE_WEIGHTS / projection_weights), 1)
    if objective.data == "pairs" and config.known_steps:
        lr *= min(max(_PAIR_STEPS / config.known_steps, 0.1), 1)
    settings = {key: getattr(OptimizerConfig, key.removeprefix("optimizer.")) for key in TUNING_KEYS} | {
        "optimizer.lr": _rounded(lr),
        "optimizer.schedule": "wsd" if given.get("optimizer.decay_fraction") else "linear",
        "optimizer.weight_decay": 0.0,
    }
    if config.optimizer.name in ("muon", "normuon") and "optimizer.lr" not in given:
        # Muon's update has an RMS of 1 / sqrt(a matrix's inputs). This learning rate makes its steps AdamW's size.
        factor = _TERNARY_LORA_FACTORS.get(objective.data, 1) if config.lora.ternary else 1
        settings["optimizer.lr"] = _rounded(
            factor * lr * objective.adam_update_rms * math.sqrt(rank or config.model.width)
        )
        settings["optimizer.adamw_lr"] = None if rank else _rounded(lr)
    return {key: value for key, value in settings.items() if key not in given}


def _rounded(lr: float) -> float:
    return float(f"{lr:.2g}")
