"""A config's model, state layout and jitted functions on a mesh. Making one allocates nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from bitnet_jax.config import Config
from bitnet_jax.data import Corpus, planned_vocab_size
from bitnet_jax.data.batch import Batch
from bitnet_jax.data.pipeline import as_batch, training_rows
from bitnet_jax.formats import StoredModel
from bitnet_jax.model import Compute, Transformer, Tree, routes
from bitnet_jax.model.quantizing import with_learned
from bitnet_jax.ops.choosing import choose_for_run, compiler_options
from bitnet_jax.quant.grid import grid_of
from bitnet_jax.system.devices import Device
from bitnet_jax.training.distributed.sharding import BATCH_AXES, MeshPlacement, make_mesh
from bitnet_jax.training.objective import Teacher
from bitnet_jax.training.step import TrainState, init_state, train_step
from bitnet_jax.training.teacher import describe_teacher, load_variables, open_teacher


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
        mesh, has_records = make_mesh(config, devices), config.train.objective != "next_token"
        compute = choose_for_run(with_records(config, has_records), mesh)
        vocab_size = vocab_size or planned_vocab_size(config.tokenizer)
        teacher = open_teacher(config)
        return TrainingPlan(
            config,
            teacher.vocab_size if teacher else vocab_size,
            config.train.steps or 1,
            mesh,
            compute,
            teacher=teacher,
            has_records=has_records,
        )

    @cached_property
    def placement(self) -> MeshPlacement:
        return MeshPlacement(self.mesh, self.config.model)

    @cached_property
    def model(self) -> Transformer:
        return Transformer(
            with_records(self.config, self.has_records).model,
            self.vocab_size,
            self.compute,
            self.placement,
            self.eos_id,
        )

    @cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes, dtypes and shardings."""
        if self.config.model.weights == "ternary":
            grid_of(self.config.model)  # Refuses a quantizer whose model couldn't be loaded.
        return self.placement.with_shardings(jax.eval_shape(partial(init_state, self.config, self.model)))

    @cached_property
    def abstract_teacher(self) -> Teacher | None:
        if self.teacher is None:
            return None
        teacher = describe_teacher(self.config, self.teacher, self.model, self.placement)
        shape = replace(teacher.model.config, document_mask=teacher.model.config.document_mask or self.has_records)
        return teacher._replace(model=teacher.model.clone(config=shape))

    @cached_property
    def abstract_batch(self) -> Batch:
        shape = (self.config.train.accumulate, self.micro_batch_size, self.config.model.context + 1)
        sharding = self.placement.sharding(None, BATCH_AXES)
        dtypes = [jnp.int32, jnp.float32, jnp.int32] + [jnp.float32] * 2 * (self.config.train.objective != "next_token")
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
        # The mask is on for the records' sake, so plain text mustn't offer it anything that wasn't asked for.
        opening_id = None if self.has_records and not config.model.document_mask else corpus.opening_id
        return rows.map(lambda local_rows: self.put(as_batch(local_rows, opening_id)))

    def put_batch(self, local_rows: np.ndarray) -> Batch:
        """From this host's rows of ids, as the cache holds them."""
        batch = as_batch(local_rows, self.eos_id)
        if self.abstract_batch.advantages is not None:
            batch = batch._replace(advantages=batch.loss_weights, reference_nats=batch.loss_weights)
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

    def new_state(self) -> TrainState:
        """Created already sharded: no device ever holds the whole state."""
        return jax.jit(partial(init_state, self.config, self.model), out_shardings=self.state_shardings)()

    def new_parameter(self, path: tuple[str, ...]) -> jax.Array:
        """One array of `new_state`. The others are never computed."""
        sharding = flatten_dict(self.state_shardings.params)[path]
        return jax.jit(lambda: flatten_dict(init_state(self.config, self.model).params)[path], out_shardings=sharding)()

    def state_around(self, params: Tree) -> TrainState:
        """A new state with these weights, and the quantizer's parameters if they lack them. No others are computed."""
        if flatten_dict(params).keys() != flatten_dict(self.abstract_state.params).keys():
            complete = partial(with_learned, config=self.config.model, key=jax.random.key(self.config.run.seed))
            jitted = jax.jit(complete, out_shardings=self.state_shardings.params["blocks"], donate_argnums=0)
            params = params | {"blocks": jitted(params["blocks"])}
        shardings = self.state_shardings._replace(params={})
        rest = jax.jit(lambda: init_state(self.config, self.model)._replace(params={}), out_shardings=shardings)()
        return rest._replace(params=params)

    @cached_property
    def traced_step(self) -> Any:
        routes.check_training(self.config.model)
        teacher = self.abstract_teacher

        def step(state: TrainState, batch: Batch, *variables: Tree) -> Any:
            taught = teacher and teacher._replace(variables=variables[0])
            return train_step(self.config, self.model, self.total_steps, state, batch, taught)

        step.__name__ = "train_step"
        jitted = jax.jit(step, out_shardings=(self.state_shardings, self.placement.sharding()), donate_argnums=0)
        return jitted.trace(self.abstract_state, self.abstract_batch, *([teacher.variables] if teacher else []))

    def teacher_arguments(self) -> list[Tree]:
        """What the step takes after the state and the batch."""
        return [load_variables(self.teacher, self.abstract_teacher)] if self.teacher and self.abstract_teacher else []

    def compile_step(self) -> jax.stages.Compiled:
        return self.traced_step.lower().compile(self.compiler_options)

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return compiler_options(self.config, self.mesh.devices.flat[0])

    @property
    def state_shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
