"""A config's model, state layout and jitted functions on a mesh. Making one allocates nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from bitnet_jax.backends import programs, routes
from bitnet_jax.backends.attach import Accelerated, attach
from bitnet_jax.backends.choosing import Compute, choose_for_run
from bitnet_jax.backends.grid import check_quantization
from bitnet_jax.backends.placement import BATCH_AXES, Placement, make_mesh
from bitnet_jax.backends.tensors import init_params
from bitnet_jax.config import Config
from bitnet_jax.core.model import Transformer, Tree, with_learned
from bitnet_jax.core.objectives import Batch, Objective
from bitnet_jax.core.step import Step, TrainState
from bitnet_jax.data.batch import as_batch
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.pipeline import training_rows
from bitnet_jax.data.tokenizer_loading import planned_vocab_size
from bitnet_jax.formats import StoredModel
from bitnet_jax.lora.adapters import check_ternary, init_adapters
from bitnet_jax.system.devices import Device
from bitnet_jax.training.native_optimizer import NativeOptimizer
from bitnet_jax.training.objectives import objective_of
from bitnet_jax.training.optimizers import INITIAL_LOSS_SCALE, LossScale, Optimizer
from bitnet_jax.training.recipe_step import step_class
from bitnet_jax.training.teacher import Teacher, describe_teacher, load_teacher, open_teacher


def with_records(config: Config, has_records: bool) -> Config:
    """The config that the step is built from. The run's own stays as it is: at inference a record comes alone."""
    return replace(config, model=replace(config.model, document_mask=True)) if has_records else config


@dataclass(frozen=True)
class TrainingPlan:
    config: Config
    vocab_size: int
    total_steps: int
    mesh: Mesh
    compute: Compute
    eos_id: int = 0
    teacher: StoredModel | None = None
    has_records: bool = False
    """Whether some rows hold several records, which are kept from seeing one another."""
    untrained_end: int | None = None
    """As in `Conventions`."""

    @staticmethod
    def planned(config: Config, devices: Sequence[Device], vocab_size: int | None = None) -> "TrainingPlan":
        """Without reading the data, so its vocabulary and length are those that the config asks for."""
        mesh, has_records = make_mesh(config, devices), objective_of(config).data != "text"
        compute = choose_for_run(with_records(config, has_records), mesh)
        vocab_size = vocab_size or planned_vocab_size(config.tokenizer)
        teacher = open_teacher(config)
        return TrainingPlan(
            config,
            teacher.vocab_size if teacher else vocab_size,
            config.known_steps or 1,
            mesh,
            compute,
            teacher=teacher,
            has_records=has_records,
        )

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.mesh, self.config.model)

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.config)

    @cached_property
    def model(self) -> Accelerated:
        config = with_records(self.config, self.has_records).model
        return attach(config, self.vocab_size, self.compute, self.placement, self.eos_id)

    @cached_property
    def step(self) -> Step:
        config, compute, model = self.config, self.compute, self.model
        optimizer = Optimizer(config.optimizer, self.total_steps, compute.precision)
        if compute.native:
            optimizer = NativeOptimizer(
                **vars(optimizer), variant=compute.native, sixteen_bits=compute.backward == "int8"
            )
        is_plain = compute.ternary_path == "fake" and (compute.attention, compute.precision) == ("dense", "float32")
        core = (
            Transformer(model.config, self.vocab_size, self.eos_id) if is_plain and self.placement.is_alone else model
        )
        teacher = self.abstract_teacher and self.abstract_teacher.model
        return step_class(config, compute.backward)(config, core, self.objective, optimizer, self.total_steps, teacher)

    def _init_state(self) -> TrainState:
        config, key = self.config, jax.random.key(self.config.run.seed)
        params = init_adapters(config.model, config.lora, key) if config.lora.rank else init_params(self.model, key)
        moments = Optimizer(config.optimizer, self.total_steps).make(config.optimizer, jnp.float32(0)).init(params)
        return TrainState(jnp.int32(0), params, moments, LossScale(jnp.float32(INITIAL_LOSS_SCALE), jnp.int32(0)))

    @cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes, dtypes and shardings."""
        if self.config.model.weights == "ternary":
            check_quantization(self.config.model)
        if self.config.lora.ternary:
            check_ternary(self.config.model, self.config.lora)
        return self.placement.with_shardings(jax.eval_shape(self._init_state))

    @cached_property
    def abstract_teacher(self) -> Teacher | None:
        if self.teacher is None:
            return None
        return describe_teacher(self.teacher, self.model, self.has_records)

    @cached_property
    def abstract_batch(self) -> Batch:
        shape = (self.config.train.accumulate, self.micro_batch_size, self.config.model.context + 1)
        sharding = self.placement.sharding(None, BATCH_AXES)
        dtypes = [jnp.int32, jnp.float32, jnp.int32] + [jnp.float32] * 2 * (self.objective.data != "text")
        return Batch(*(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for dtype in dtypes))

    @property
    def micro_batch_size(self) -> int:
        return self.config.train.batch_size // self.config.train.accumulate

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.params))

    def local_rows(self) -> list[int]:
        """The rows of a whole batch that this host reads."""
        size, rows = self.micro_batch_size, self.placement.local_rows(self.micro_batch_size)
        return [index * size + row for index in range(self.config.train.accumulate) for row in rows]

    def batches(self, corpus: Corpus, seed: int | None = None) -> Any:
        """A Grain data set with each step's Batch, on the devices."""
        config, seed = self.config, self.config.run.seed if seed is None else seed
        rows = training_rows(corpus, config.model.context, config.train.batch_size, seed, self.local_rows())
        # Packed records force the mask on. Mark no boundaries in plain text unless `model.document_mask` is set.
        opening_id = None if self.has_records and not config.model.document_mask else corpus.opening_id
        return rows.map(lambda local_rows: self.put(as_batch(local_rows, opening_id)))

    def put_batch(self, local_rows: np.ndarray) -> Batch:
        """From this host's rows of ids, as the cache holds them."""
        batch = as_batch(local_rows, self.eos_id)
        if self.abstract_batch.advantages is not None:
            batch = batch._replace(advantages=batch.loss_weights, reference_nll=batch.loss_weights)
        return self.put(batch)

    def put(self, rows: Batch) -> Batch:
        """A step's batch, from this host's rows of it."""
        whole = self.abstract_batch.tokens
        local = rows.map(lambda field: field.reshape(whole.shape[0], -1, whole.shape[2]))
        return local.map(lambda field: jax.make_array_from_process_local_data(whole.sharding, field, whole.shape))

    def put_whole(self, rows: Batch) -> Batch:
        """A micro-batch that every host has all of."""
        sharding = self.placement.sharding(BATCH_AXES)
        return rows.map(lambda field: jax.make_array_from_callback(field.shape, sharding, field.__getitem__))

    def blank_batch(self) -> Batch:
        return self.put_batch(np.zeros((len(self.local_rows()), self.config.model.context + 1), np.int32))

    def random_batch(self) -> Batch:
        shape = len(self.local_rows()), self.config.model.context + 1
        return self.put_batch(np.random.default_rng(0).integers(self.vocab_size, size=shape, dtype=np.int32))

    def new_state(self) -> TrainState:
        """Created already sharded: no device ever holds the whole state."""
        return jax.jit(self._init_state, out_shardings=self.state_shardings)()

    def new_parameter(self, path: tuple[str, ...]) -> jax.Array:
        """One array of `new_state`. The others are never computed."""
        sharding = flatten_dict(self.state_shardings.params)[path]
        return jax.jit(lambda: flatten_dict(self._init_state().params)[path], out_shardings=sharding)()

    def state_around(self, params: Tree) -> TrainState:
        """A new state with these weights, and the quantizer's parameters if they lack them. No others are computed."""
        if flatten_dict(params).keys() != flatten_dict(self.abstract_state.params).keys():
            complete = partial(with_learned, self.config.model, key=jax.random.key(self.config.run.seed))
            jitted = jax.jit(complete, out_shardings=self.state_shardings.params["blocks"], donate_argnums=0)
            params = params | {"blocks": jitted(params["blocks"])}
        shardings = self.state_shardings._replace(params={})
        rest = jax.jit(lambda: self._init_state()._replace(params={}), out_shardings=shardings)()
        return rest._replace(params=params)

    @cached_property
    def traced_step(self) -> Any:
        routes.check_training(self.config.model)
        shardings, teacher = (self.state_shardings, self.placement.sharding()), self.abstract_teacher
        jitted = programs.jit(self.compute, self.step.train_step, out_shardings=shardings, donate_argnums=0)
        return jitted.trace(self.abstract_state, self.abstract_batch, *([teacher.params] if teacher else []))

    def teacher_arguments(self) -> list[Tree]:
        """What the step takes after the state and the batch."""
        return [load_teacher(self.teacher, self.abstract_teacher)] if self.teacher and self.abstract_teacher else []

    def compile_step(self) -> jax.stages.Compiled:
        return self.timed_compile[0]

    @cached_property
    def timed_compile(self) -> tuple[jax.stages.Compiled, float]:
        """With the seconds that tracing and compiling took."""
        start = time.perf_counter()
        return self.traced_step.lower().compile(), time.perf_counter() - start

    @property
    def state_shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
