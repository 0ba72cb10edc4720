"""The layer types, quantizers, optimizers, objectives and rewards that a config can name.

A config only names them. Users' code comes from their script or from BITNET_JAX_PLUGINS, so opening someone else's
config or run executes nothing.
"""

import importlib
import inspect
import logging
import os
import re
import runpy
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from bitnet_jax.config.fields import Unquoted, convert, nearest
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

PLUGINS_VARIABLE = "BITNET_JAX_PLUGINS"
DELTA_NET = "bitnet_jax.architectures.delta_net"

F = TypeVar("F", bound=Callable[..., Any])


class Registry:
    def __init__(self, key: str, decorator: str, *built_in: Any, shipped: str = __name__, **named: Any) -> None:
        """`shipped` is a module that registers more."""
        self._key, self._decorator, self._shipped = key, decorator, shipped
        self._all = named | {_name_of(each): each for each in built_in}

    def add(self, function: F) -> F:
        """Offers a function or a class under its own name. `MyClass` becomes my_class."""
        importlib.import_module(self._shipped)
        if old := self._all.get(name := _name_of(function)):  # As when a notebook's cell runs again.
            importlib.import_module("jax").clear_caches()
            if is_shipped(old):
                log.warning("Your %s=%s replaces the built-in one.", self._key, name)
        self._all[name] = function
        return function

    def named(self, name: str) -> Any:
        importlib.import_module(self._shipped)
        for path in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)):
            _run_once(path)
        if name not in self._all:
            raise InputError(
                f"{self._key} must be one of {', '.join(self._all)}, not {name!r}. For one of your own, decorate it "
                f"with @bitnet_jax.{self._decorator}, in your script or in a file that {PLUGINS_VARIABLE} names."
            )
        return self._all[name]


def architecture(name: str) -> Any:
    """A module of `bitnet_jax.architectures`. Those build on the core, so the core can't import them."""
    return importlib.import_module(f"bitnet_jax.architectures.{name}")


def is_shipped(definition: Any) -> bool:
    return definition.__module__.startswith("bitnet_jax.")


def with_options(definition: Any, options: Iterable[str], quantizer: str) -> partial[Any]:
    """Binds each NAME=VALUE of `model.quantizer_options`, as the type of that argument's default."""
    parameters, values = inspect.signature(definition).parameters.values(), {}
    types = {each.name: type(each.default) for each in parameters if each.name != "progress"}
    types = {name: kind for name, kind in types.items() if kind in (bool, int, float, str)}
    for name, _, value in (map(str.strip, option.partition("=")) for option in options):
        if name not in types:
            advice = nearest(name, types) if types else "It has none, so set model.quantizer_options=[]."
            raise InputError(f"The quantizer {quantizer} has no option {name}. {advice}")
        values[name] = convert(Unquoted(value), types[name], f"{name} in model.quantizer_options")
    return partial(definition, **values)


def _name_of(definition: Any) -> str:
    name = definition.__name__
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower() if isinstance(definition, type) else name


@cache
def _run_once(name: str) -> dict[str, Any]:
    if not (path := Path(name).expanduser().resolve()).is_file():
        raise InputError(f"{PLUGINS_VARIABLE} names {path}, which doesn't exist. Name a Python file.")
    return runpy.run_path(str(path))
