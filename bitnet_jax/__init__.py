"""Train ternary (BitNet b1.58) language models in JAX. docs/api.md lists the public names.

They load on first use, so importing the package is quick and starts no JAX back end.
"""

import importlib

from bitnet_jax.errors import BitnetError, InputError, OutOfMemoryError, StorageError
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.system.version import __version__ as __version__

TYPE_CHECKING = False  # Not typing's: a command can't handle Ctrl-C until this file has been imported.
if TYPE_CHECKING:
    from typing import Any

    from bitnet_jax.ablation.results import AblationResult
    from bitnet_jax.ablation.running import ablate
    from bitnet_jax.config import Config, load_config
    from bitnet_jax.conversion.converting import ConversionResult, convert
    from bitnet_jax.core.model import register_layer_type
    from bitnet_jax.core.objectives import Objective, PairObjective, register_objective
    from bitnet_jax.core.quant import register_quantizer
    from bitnet_jax.formats.exporting.export import export
    from bitnet_jax.inference.language_model import LanguageModel
    from bitnet_jax.inference.loading import load
    from bitnet_jax.planning.plan import Plan, plan
    from bitnet_jax.reporting.live import LivePlot
    from bitnet_jax.reporting.report import write_report
    from bitnet_jax.training.monitoring.result import RunResult
    from bitnet_jax.training.optimizers import register_optimizer
    from bitnet_jax.training.rewards import register_reward
    from bitnet_jax.training.run import train

_NAMES = {
    "ablation.results": "AblationResult",
    "ablation.running": "ablate",
    "config": "Config load_config",
    "conversion.converting": "ConversionResult convert",
    "core.model": "register_layer_type",
    "core.objectives": "Objective PairObjective register_objective",
    "core.quant": "register_quantizer",
    "formats.exporting.export": "export",
    "inference.language_model": "LanguageModel",
    "inference.loading": "load",
    "planning.plan": "Plan plan",
    "reporting.live": "LivePlot",
    "reporting.report": "write_report",
    "training.rewards": "register_reward",
    "training.monitoring.result": "RunResult",
    "training.optimizers": "register_optimizer",
    "training.run": "train",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = ["BitnetError", "InputError", "OutOfMemoryError", "StorageError", *_HOMES]


@stopping_on_signals()
def _load(module: str) -> "Any":
    return importlib.import_module(f"{__name__}.{module}")


def __getattr__(name: str) -> "Any":
    if name in _HOMES:
        return getattr(_load(_HOMES[name]), name)
    if name in ("config", "formats", "inference", "model", "quant"):
        return _load(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
