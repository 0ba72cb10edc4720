"""The preset `scaled` at each depth that suits the user's overrides."""

from collections.abc import Iterator, Sequence

from bitnet_jax.config import Config, load_config
from bitnet_jax.errors import InputError

DEEPEST = 48


def keys_of(overrides: Sequence[str]) -> set[str]:
    return {text.partition("=")[0].strip() for text in overrides}


def at_depth(layers: int, overrides: Sequence[str]) -> Config:
    return load_config("scaled", [f"model.layers={layers}", *overrides])


def valid_depths(overrides: Sequence[str], first: int = 1) -> Iterator[Config]:
    """model.kv_heads=2, for one, rules out the odd depths. If none is left, the first one's error is raised."""
    depths, errors = range(first, first + 1 if "model.layers" in keys_of(overrides) else DEEPEST + 1), []
    for layers in depths:
        try:
            yield at_depth(layers, overrides)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(depths):
        raise errors[0]
