"""Train ternary (BitNet b1.58) language models in JAX.

The names below load on first use, so importing the package is quick and starts no JAX back end.
"""

import importlib

from bitnet_jax.errors import BitnetError, InputError, OutOfMemoryError, StorageError
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.system.version import __version__ as __version__

TYPE_CHECKING = False  # Not typing's: a command can't handle Ctrl-C until this file has been imported.
if TYPE_CHECKING:
    from typing import Any

    from bitnet_jax.ablation import AblationResult, ablate
    from bitnet_jax.config import Config, load_config
    from bitnet_jax.conversion import ConversionResult, convert
    from bitnet_jax.formats import export
    from bitnet_jax.inference import LanguageModel, load
    from bitnet_jax.quant.interface import register_quantizer
    from bitnet_jax.reporting.live import LivePlot
    from bitnet_jax.reporting.report import write_report
    from bitnet_jax.training.monitoring.result import RunResult
    from bitnet_jax.training.optimizers import register_optimizer
    from bitnet_jax.training.preferences.rewards import register_reward
    from bitnet_jax.training.run import train

__all__ = [
    "AblationResult",
    "BitnetError",
    "Config",
    "ConversionResult",
    "InputError",
    "LanguageModel",
    "LivePlot",
    "OutOfMemoryError",
    "RunResult",
    "StorageError",
    "ablate",
    "convert",
    "export",
    "load",
    "load_config",
    "register_optimizer",
    "register_quantizer",
    "register_reward",
    "train",
    "write_report",
]

_HOMES = {
    "Config": "config",
    "load_config": "config",
    "AblationResult": "ablation",
    "ablate": "ablation",
    "ConversionResult": "conversion",
    "convert": "conversion",
    "LivePlot": "reporting.live",
    "write_report": "reporting.report",
    "LanguageModel": "inference",
    "export": "formats",
    "load": "inference",
    "RunResult": "training.monitoring.result",
    "train": "training.run",
    "register_optimizer": "training.optimizers",
    "register_quantizer": "quant.interface",
    "register_reward": "training.preferences.rewards",
}


@stopping_on_signals()
def _load(module: str) -> "Any":
    return importlib.import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> "Any":
    if name in _HOMES:
        return getattr(_load(_HOMES[name]), name)
    if name in ("config", "data", "model", "quant"):
        return _load(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
