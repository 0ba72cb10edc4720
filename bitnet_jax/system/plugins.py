"""Users' own quantizers, optimizers and rewards.

A config only names them. Their code comes from the user's script or from BITNET_JAX_PLUGINS, so opening someone
else's config or run executes nothing.
"""

import os
import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from bitnet_jax.errors import InputError

PLUGINS_VARIABLE = "BITNET_JAX_PLUGINS"

F = TypeVar("F", bound=Callable[..., Any])


class Registry(Generic[F]):
    def __init__(self, key: str, decorator: str, **built_in: F) -> None:
        self._key, self._decorator, self._built_in, self._all = key, decorator, set(built_in), built_in

    def add(self, function: F) -> F:
        if function.__name__ in self._built_in:
            raise InputError(f"{self._key}={function.__name__} is built in. Give your function another name.")
        if function.__name__ in self._all:  # As when a notebook's cell runs again.
            import jax

            jax.clear_caches()
        self._all[function.__name__] = function
        return function

    def named(self, name: str) -> F:
        if name not in self._built_in:
            for path in filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)):
                _run_once(Path(path).expanduser().resolve())
        if name not in self._all:
            raise InputError(
                f"{self._key} must be one of {', '.join(self._all)}, not {name!r}. For one of your own, decorate it "
                f"with @bitnet_jax.{self._decorator}, in your script or in a file that {PLUGINS_VARIABLE} names."
            )
        return self._all[name]


@cache
def _run_once(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{PLUGINS_VARIABLE} names {path}, which doesn't exist. Name a Python file.")
    return runpy.run_path(str(path))
