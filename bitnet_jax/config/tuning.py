"""The optimizer's settings for tuning a trained model. docs/finetuning.md has the ablations that chose them."""

import math
from typing import Any, NamedTuple

from bitnet_jax.config.schema import Config, OptimizerConfig

TUNING_KEYS = tuple(
    f"optimizer.{name}"
    for name in ("lr", "adamw_lr", "schedule", "warmup_steps", "decay_fraction", "final_lr_fraction", "weight_decay")
)
"""A tune takes these from the user or from this module, and never from a pretraining preset."""
FITTED_KEYS = ("model.context", "grpo.max_new_tokens")
"""Unless the user sets these, they are fitted to the records."""
REFERENCE_WEIGHTS = 1_310_720
"""In the quick start's projections. Above that, a learning rate falls with the square root of the model's size."""


class _Rates(NamedTuple):
    whole: float
    lora: float


# AdamW's peak learning rates at the reference size. A ternary weight moves only when its code flips, and needs more.
_RATES = {
    "next_token": {"ternary": _Rates(whole=3e-3, lora=1e-2), "float": _Rates(whole=1e-3, lora=1e-2)},
    "dpo": {"ternary": _Rates(whole=4e-5, lora=2e-4), "float": _Rates(whole=1.5e-5, lora=2e-4)},
    "grpo": {"ternary": _Rates(whole=2e-4, lora=1e-3), "float": _Rates(whole=1e-4, lora=5e-4)},
}
_ADAM_UPDATE_RMS = {"next_token": 0.2, "dpo": 0.5, "grpo": 0.2}
"""Over its learning rate. DPO's gradient keeps its direction from step to step."""
_DPO_STEPS = 200
"""DPO has no minimum, and Adam goes on at full speed as its gradient vanishes. So a longer run takes smaller steps."""


def tuning_defaults(config: Config, given: dict[str, Any], projection_weights: int) -> dict[str, Any]:
    """A value for each of TUNING_KEYS that isn't `given`."""
    rates, rank = _RATES[config.train.objective][config.model.weights], config.lora.rank
    lr = (rates.lora if rank else rates.whole) * min(math.sqrt(REFERENCE_WEIGHTS / projection_weights), 1)
    if config.train.objective == "dpo" and config.train.steps:
        lr *= min(max(_DPO_STEPS / config.train.steps, 0.1), 1)
    settings = {key: getattr(OptimizerConfig, key.removeprefix("optimizer.")) for key in TUNING_KEYS} | {
        "optimizer.lr": _rounded(lr),
        "optimizer.schedule": "wsd" if given.get("optimizer.decay_fraction") else "linear",
        "optimizer.weight_decay": 0.0,
    }
    if config.optimizer.name in ("muon", "normuon") and "optimizer.lr" not in given:
        # Muon's update has an RMS of 1 / sqrt(a matrix's inputs). This learning rate makes its steps AdamW's size.
        update_rms = lr * _ADAM_UPDATE_RMS[config.train.objective]
        settings["optimizer.lr"] = _rounded(update_rms * math.sqrt(rank or config.model.width))
        settings["optimizer.adamw_lr"] = None if rank else _rounded(lr)
    return {key: value for key, value in settings.items() if key not in given}


def _rounded(lr: float) -> float:
    return float(f"{lr:.2g}")
