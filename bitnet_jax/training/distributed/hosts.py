"""Several hosts acting as one. With a single process, everything here is a plain call."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bitnet_jax.errors as errors
from bitnet_jax.config import DistributedConfig

T = TypeVar("T")

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


def launched_on_many_hosts(environment: Mapping[str, str]) -> bool:
    # Not SLURM_NTASKS: that is also set in a batch script that starts just one process.
    counts = (environment.get(name, "1") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    return any(count != "1" for count in counts) or "," in environment.get("TPU_WORKER_HOSTNAMES", "")


def join_hosts(config: DistributedConfig) -> None:
    """Start `jax.distributed` if this is one process of several. It must precede any other use of JAX."""
    wanted = config.mode == "on" or config.coordinator or (config.mode == "auto" and launched_on_many_hosts(os.environ))
    if not wanted or jax.distributed.is_initialized():
        return
    # The coordinator would otherwise listen on every interface.
    on_loopback = config.coordinator and config.coordinator.rpartition(":")[0] in _LOOPBACK_HOSTS
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.processes,
            config.process_id,
            cluster_detection_method="deactivate" if config.coordinator else None,
            coordinator_bind_address=config.coordinator if on_loopback else None,
        )
    except (ValueError, RuntimeError) as error:
        raise errors.InputError(
            f"Can't join the other hosts: {error} Set distributed.coordinator, distributed.processes and "
            "distributed.process_id, or distributed.mode=off to train in this process alone."
        ) from error


def check_joined() -> None:
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise errors.InputError(
            "This is one host of a TPU pod. Run the command on every host, with distributed.mode=on."
        )


def is_primary() -> bool:
    return jax.process_index() == 0


def from_primary(action: Callable[[], T]) -> T:
    """Run `action` on the first host, and give every host its JSON-able result or its error."""
    if jax.process_count() == 1:
        return action()
    outcomes = _exchange(action if is_primary() else lambda: None)
    return outcomes[0]


def on_every_host(action: Callable[[], T]) -> T:
    """Run `action` everywhere. If it raises one of our errors on any host, all raise it, and none is left waiting."""
    if jax.process_count() == 1:
        return action()
    results: list[T] = []
    _exchange(lambda: results.append(action()))
    return results[0]


def _exchange(action: Callable[[], Any]) -> list[Any]:
    try:
        outcome = {"result": action()}
    except errors.BitnetError as error:
        outcome = {"error": type(error).__name__, "message": str(error)}
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    longest = multihost_utils.process_allgather(np.int32(len(message))).max()
    gathered = multihost_utils.process_allgather(np.pad(message, (0, longest - len(message))))
    outcomes = [json.loads(row.tobytes().rstrip(b"\0")) for row in gathered]
    for host, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise getattr(errors, outcome["error"], errors.BitnetError)(f"On host {host}: {outcome['message']}")
    return [outcome["result"] for outcome in outcomes]


def to_host(array: jax.Array) -> np.ndarray:
    """The whole of a sharded array. Every host must call this."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


class Vote:
    """Lets all hosts act at the same step on what only one has seen: a signal, or its clock.

    Each call gives the largest values that any host proposed in the call before. Being one call late, it never
    makes the device wait.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._largest = jax.jit(lambda votes: votes.max(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._in_flight: jax.Array | None = None

    def __call__(self, *values: int) -> list[int]:
        if jax.process_count() == 1:
            return list(values)
        local = np.tile(np.array(values, np.int32), (jax.local_device_count(), 1))
        previous = self._in_flight
        self._in_flight = self._largest(jax.make_array_from_process_local_data(self._sharding, local))
        return [0] * len(values) if previous is None else np.asarray(previous).tolist()
