"""A backward pass that one compiled program hands to another."""

from dataclasses import dataclass, field
from typing import Any

import jax

from bitnet_jax.model import Tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Residuals:
    """What `jax.vjp` returned, less the frozen weights: as a program's results, those would be copied."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})
    weight_places: tuple[int | None, ...] = field(metadata={"static": True})

    @staticmethod
    def of(pull_back: Any, weights: Tree) -> "Residuals":
        leaves, structure = jax.tree.flatten(pull_back)
        places = {id(leaf): place for place, leaf in enumerate(jax.tree.leaves(weights))}
        own = [None if id(leaf) in places else leaf for leaf in leaves]
        return Residuals(own, structure, tuple(places.get(id(leaf)) for leaf in leaves))

    def pull_back(self, weights: Tree, gradient: jax.Array) -> Any:
        frozen, pairs = jax.tree.leaves(weights), zip(self.leaves, self.weight_places, strict=True)
        return self.structure.unflatten([leaf if place is None else frozen[place] for leaf, place in pairs])(gradient)
