"""Does X help? Arms times seeds, trained and compared. Importing it loads no JAX."""

from bitnet_jax.ablation.plan import Ablation, load_ablation
from bitnet_jax.ablation.results import AblationResult, ArmResult
from bitnet_jax.ablation.running import ablate

__all__ = ["Ablation", "AblationResult", "ArmResult", "ablate", "load_ablation"]
