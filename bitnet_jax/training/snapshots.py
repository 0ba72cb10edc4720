"""The model in training, packed as `load` would give it: for tasks, rollouts and the closing sample."""

import dataclasses
import functools
from dataclasses import dataclass

import jax

from bitnet_jax.data import Corpus
from bitnet_jax.formats.run_folder import from_params, with_adapters
from bitnet_jax.inference import LanguageModel
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.lora.base import Base
from bitnet_jax.model import Tree
from bitnet_jax.training.distributed import hosts
from bitnet_jax.training.plan import TrainingPlan
from bitnet_jax.training.startup import warm_start
from bitnet_jax.weights.stored import Adapters, StoredModel


@dataclass(frozen=True)
class Snapshots:
    plan: TrainingPlan
    corpus: Corpus
    start: warm_start.WarmStart
    base: Base | None

    def of(self, params: Tree) -> LanguageModel:
        """Every host must call this, unless `params` are already on the host."""
        config = self.plan.config
        params = jax.tree.map(lambda leaf: hosts.to_host(leaf) if isinstance(leaf, jax.Array) else leaf, params)
        if self.base:
            adapters = Adapters(config.lora, params, self.base.identity)
            stored = with_adapters(self._source, config, adapters, self.corpus.tokenizer)
        else:
            stored = from_params(config.run.dir, config, params, self.corpus.tokenizer)
        stored = dataclasses.replace(stored, conventions=self.corpus.conventions)
        return pack_model(stored, self.plan.mesh.local_devices[0])

    @functools.cached_property
    def _source(self) -> StoredModel:
        return warm_start.source_of(self.start)
