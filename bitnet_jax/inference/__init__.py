"""Using a trained model."""

from bitnet_jax.inference.chat import Chat
from bitnet_jax.inference.language_model import LanguageModel
from bitnet_jax.inference.likelihoods import Likelihood
from bitnet_jax.inference.loading import load
from bitnet_jax.inference.scoring import Score
from bitnet_jax.inference.writing import Completion

__all__ = ["Chat", "Completion", "LanguageModel", "Likelihood", "Score", "load"]
