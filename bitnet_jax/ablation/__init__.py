"""Ablations: each arm (a set of overrides) is trained with each seed, and the arms are compared.

Importing it loads no JAX.
"""

from bitnet_jax.ablation.plan import Ablation, load_ablation
from bitnet_jax.ablation.results import AblationResult, ArmResult
from bitnet_jax.ablation.running import ablate

__all__ = ["Ablation", "AblationResult", "ArmResult", "ablate", "load_ablation"]
