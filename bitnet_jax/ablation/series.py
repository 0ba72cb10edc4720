"""Which arms form a series: one recipe, at several sizes or lengths."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bitnet_jax.ablation.arms import read_settings
from bitnet_jax.config import Config, flatten
from bitnet_jax.config.branches import parent_and_step
from bitnet_jax.config.studies import Settings
from bitnet_jax.errors import InputError

SIZE_KEYS = tuple(f"model.{name}" for name in ("width", "layers", "heads", "kv_heads", "head_dim", "ffn"))
LENGTH_KEYS = ("train.steps", "train.epochs")
# A larger arm often needs other values of these, and learns the same with them.
_INCIDENTAL = (
    "run.sample",
    "run.export",
    "checkpoint.",
    "mesh.",
    "eval.every",
    "train.log_every",
    "train.accumulate",
    "model.remat",
)


@dataclass(frozen=True)
class Sized:
    """An arm that crossing made: one of the file's arms, at one of its `sizes`."""

    series: str
    size: str

    def __str__(self) -> str:
        return f"{self.series} at {self.size}"


def cross(arms: dict[str, Settings], sizes: Any) -> dict[Sized, Settings]:
    """Size by size, so that those compared with each other are neighbours."""
    if not isinstance(sizes, Mapping) or not sizes or any(not str(name).strip() for name in sizes):
        raise InputError("sizes must give each size's name and its settings, such as `small: {model.width: 64}`.")
    crossed = {}
    for size, values in sizes.items():
        settings = read_settings(values, f"The size {size}")
        for arm, own in arms.items():
            if both := sorted(own.keys() & settings.keys()):
                raise InputError(
                    f"The arm {arm} and the size {size} both set {both[0]}. Keep one. To tune it for each pair, write "
                    f"the pairs out as arms, with `size_keys: [{both[0]}]` in place of `sizes`."
                )
            crossed[Sized(arm, str(size))] = settings | own
    if len(set(map(str, crossed))) < len(arms) * len(sizes):
        raise InputError("Two pairs of an arm and a size get the same name. Rename an arm or a size.")
    return crossed


def infer_series(arms: dict[str, Settings], configs: dict[str, Config], size_keys: Iterable[str]) -> dict[str, str]:
    """Each arm's series, named by the settings that set it apart."""
    # Branches of one run differ in their length alone.
    parents = {arm: parent_and_step(config.run.branch_from or "")[0] for arm, config in configs.items()}
    values = {arm: flatten(config) | {"run.branch_from": parents[arm]} for arm, config in configs.items()}
    scaled = {*SIZE_KEYS, *LENGTH_KEYS, *size_keys}
    keys = [
        key
        for key in dict.fromkeys(key for settings in arms.values() for key in settings)
        if key not in scaled
        and not key.startswith(_INCIDENTAL)
        and len({repr(own[key]) for own in values.values()}) > 1
    ]
    return {arm: " ".join(f"{key}={own[key]}" for key in keys) or "all arms" for arm, own in values.items()}
