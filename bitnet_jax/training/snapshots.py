"""The model in training, packed as `load` would give it: for tasks, rollouts and the closing sample."""

import dataclasses
import functools
from dataclasses import dataclass

import jax

from bitnet_jax.data import Corpus
from bitnet_jax.formats.run_folder import from_params, with_adapters
from bitnet_jax.inference import LanguageModel
from bitnet_jax.inference.loading import pack_model
from bitnet_jax.lora.adapters import adapter_variables, layer_of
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
    _rollout_base: list[LanguageModel] = dataclasses.field(default_factory=list)

    def of(self, params: Tree, as_trained: bool = False) -> LanguageModel:
        """Every host must call this, unless `params` are already on the host.

        With `as_trained` the samples are the policy's own: the head and the cache are rounded no more than in training,
        and the model's sampling defaults are off.
        """
        params = jax.tree.map(lambda leaf: hosts.to_host(leaf) if isinstance(leaf, jax.Array) else leaf, params)
        if not (self.base and as_trained):
            return self._packed(params, as_trained)
        if not self._rollout_base:  # Only the adapters change from step to step.
            self._rollout_base.append(self._packed(params, as_trained))
        [model], config = self._rollout_base, self.plan.config
        layers = tuple(adapter_variables(layer_of(params, index), config.lora) for index in range(config.model.layers))
        adapters = {"blocks": jax.device_put(layers, self.plan.mesh.local_devices[0])}
        return dataclasses.replace(model, weights=model.weights | {"adapters": adapters})

    def _packed(self, params: Tree, as_trained: bool) -> LanguageModel:
        config = self.plan.config
        if self.base:
            adapters = Adapters(config.lora, params, self.base.identity)
            stored = with_adapters(self._source, config, adapters, self.corpus.tokenizer)
        else:
            stored = from_params(config.run.dir, config, params, self.corpus.tokenizer)
        stored = dataclasses.replace(stored, conventions=self.corpus.conventions)
        precision = "float32" if as_trained and self.plan.compute.precision == "float32" else "auto"
        head = "bfloat16" if as_trained and precision == "auto" and not stored.table_group else "auto"
        model = pack_model(stored, self.plan.mesh.local_devices[0], precision, head=head)
        return model.without_sampling_defaults() if as_trained else model

    @functools.cached_property
    def _source(self) -> StoredModel:
        return warm_start.source_of(self.start)
