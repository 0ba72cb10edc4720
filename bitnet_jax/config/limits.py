"""Ceilings for the numbers that reach a device or size an array. An interval, such as eval.every, has none."""

from collections.abc import Mapping
from typing import Any

from bitnet_jax.errors import InputError

_INT32 = 2**31 - 1
_FLOAT32 = 3.4e38
_CEILINGS = {
    **{f"model.{name}": _INT32 for name in ("width", "layers", "heads", "kv_heads", "ffn", "context", "window")},
    **dict.fromkeys(("optimizer.warmup_steps", "lora.rank", "run.sample_tokens", "distributed.processes"), _INT32),
    **{f"optimizer.{name}": _FLOAT32 for name in ("lr", "adamw_lr", "weight_decay", "clip")},
    "model.head_dim": 2**16,
    "train.epochs": _INT32,
    "lora.alpha": _FLOAT32,
    "data.max_tokens": 1e300,  # The bytes to read are reckoned from it, as a float.
    # The host gathers a whole batch before the device can say that it doesn't fit.
    "train.batch_size": 2**24,
}


def check_limits(settings: Mapping[str, Any]) -> None:
    for key, ceiling in _CEILINGS.items():
        if (settings[key] or 0) > ceiling:
            raise InputError(f"{key} must be at most {ceiling:,}, not {settings[key]:.10g}.")
    if (tokens := settings["train.batch_size"] * settings["model.context"]) > _INT32:
        raise InputError(
            f"train.batch_size times model.context is {tokens:,} tokens a step, and the most is {_INT32:,}. Lower one."
        )
