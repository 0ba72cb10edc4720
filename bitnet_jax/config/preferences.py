"""The `dpo` and `grpo` sections."""

from dataclasses import dataclass
from typing import Literal

from bitnet_jax.config.fields import setting

ObjectiveName = Literal["next_token", "dpo", "grpo"]


@dataclass(frozen=True)
class DpoConfig:
    beta: float = setting(0.1, above=0)


@dataclass(frozen=True)
class GrpoConfig:
    reward: str | None = None
    samples: int = setting(8, at_least=2)
    max_new_tokens: int = setting(128, at_least=1)
    kl: float = setting(0.0, at_least=0)
