"""A fingerprint of the code that shapes a run's result, so that an edit between two starts shows."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from bitnet_jax.config import Config
from bitnet_jax.config.plugins import is_shipped
from bitnet_jax.core.model import LAYER_TYPES
from bitnet_jax.core.objectives import OBJECTIVES
from bitnet_jax.core.quant import QUANTIZERS
from bitnet_jax.system.version import __version__
from bitnet_jax.training.optimizers import OPTIMIZERS
from bitnet_jax.training.rewards import REWARDS

_PACKAGE = Path(__file__).resolve().parents[1]
_FILES = """core/**/*.py architectures/*.py quantizers.py data/pipeline.py
    training/optimizers.py training/recipe_step.py training/examples/*.py training/rewards.py"""

Code = dict[str, Any]


def code_of(config: Config) -> Code:
    """The release, and a hash for each of those files and for each of the user's plug-ins that the config names."""
    files = sorted(file for pattern in _FILES.split() for file in _PACKAGE.glob(pattern))
    parts = {file.relative_to(_PACKAGE).as_posix(): _syntax(file) for file in files}
    names = config.model.quantizer, config.optimizer.name, config.train.objective, config.grpo.reward
    layer_types = ((LAYER_TYPES, name) for name in config.model.layer_types)
    for registry, name in (*zip((QUANTIZERS, OPTIMIZERS, OBJECTIVES, REWARDS), names, strict=True), *layer_types):
        if name and not is_shipped(definition := registry.named(name)):
            parts[f"the plug-in {name}"] = _bytecode(definition, definition.__module__, ())
    hashes = {name: hashlib.sha256(ascii(part).encode()).hexdigest()[:16] for name, part in parts.items()}
    return {"release": f"{__version__} on Python {sys.version_info.major}.{sys.version_info.minor}", "hashes": hashes}


def edits_since(earlier: Sequence[Code], now: Code) -> str:
    """What differs from any of the `earlier` fingerprints."""
    return ", ".join(sorted({name for code in earlier for name, _ in code["hashes"].items() ^ now["hashes"].items()}))


def _syntax(file: Path) -> Any:
    """Comments, docstrings and layout don't count."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                each for each in body if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
            ]
    return ast.dump(tree)


def _bytecode(value: Any, module: str, callers: tuple[Any, ...]) -> Any:
    """A plug-in with the helpers and the constants that it uses, but not the rest of the script that defines it."""
    if isinstance(value, tuple | frozenset):
        return (
            sorted(map(ascii, value))
            if isinstance(value, frozenset)
            else [_bytecode(each, module, callers) for each in value]
        )
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _bytecode(value.co_consts, module, callers)
    if isinstance(value, int | float | str):
        return value
    value = value.fget if isinstance(value, property) else value
    if not callable(value) or getattr(value, "__module__", None) != module or value in callers:
        return None
    if inspect.isfunction(value := inspect.unwrap(value)):
        names = inspect.getclosurevars(value)
        used = [each for name, each in sorted(names.globals.items()) if name.isupper() or callable(each)]
        members = value.__code__, value.__defaults__, *names.nonlocals.values(), *used
    else:
        own = [each for name, each in vars(value).items() if name[0] != "_" or inspect.isfunction(each)]
        members = *own, *getattr(value, "__bases__", [type(value)])
    return _bytecode(members, module, (*callers, value))
