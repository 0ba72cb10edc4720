"""Several hosts acting as one. With a single process, everything here is a plain call."""

import importlib.util
import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bitnet_jax.errors as errors
from bitnet_jax.config import DistributedConfig
from bitnet_jax.system.signals import is_stop, stopping_on_signals

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_POLL_SECONDS = 0.2
_endings = itertools.count()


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
    detection = "deactivate" if config.coordinator else _detection_method(os.environ)
    devices = None if config.coordinator else _local_devices(os.environ)
    try:
        with stopping_on_signals():  # JAX takes SIGTERM for itself and then ignores it. The block's end takes it back.
            jax.distributed.initialize(
                config.coordinator,
                config.processes,
                config.process_id,
                local_device_ids=devices,
                cluster_detection_method=detection,
                coordinator_bind_address=config.coordinator if on_loopback else None,
            )
    except (ValueError, RuntimeError) as error:
        raise errors.InputError(
            f"Can't join the other hosts: {error} Set distributed.coordinator, distributed.processes and "
            "distributed.process_id, or distributed.mode=off to train in this process alone."
        ) from error


def _detection_method(environment: Mapping[str, str]) -> str | None:
    if "OMPI_COMM_WORLD_SIZE" not in environment or "OMPI_MCA_orte_hnp_uri" in environment:
        return None
    if importlib.util.find_spec("mpi4py") is None:
        raise errors.InputError(
            "Open MPI 5 doesn't tell its processes where the first one is, so they need mpi4py. Run: pip install "
            "mpi4py. Or set distributed.coordinator, distributed.processes and distributed.process_id."
        )
    return "mpi4py"


def _local_devices(environment: Mapping[str, str]) -> list[int] | None:
    """Under Slurm and Open MPI, JAX takes one GPU for each task if given None, and all the node's if given no ids."""
    if "OMPI_COMM_WORLD_SIZE" in environment:  # First, as mpirun may itself have been started by srun.
        is_alone = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
    elif "SLURM_STEP_NUM_TASKS" in environment:
        is_alone = environment["SLURM_STEP_NUM_TASKS"] == environment.get("SLURM_STEP_NUM_NODES")
    else:
        return None
    if environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if not is_alone:
        log.info("Tasks share a node, so each takes at most one GPU. Start one task for each GPU, or for each node.")
    return [] if is_alone else None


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


def largest(value: int) -> int:
    return value if jax.process_count() == 1 else max(_exchange(lambda: value))


@contextmanager
def ending_together() -> Iterator[None]:
    """Hold the other hosts at the block's end until the first is through it, however long it exports or samples.

    JAX's exit and its collectives both give up after a while, so they wait by polling the coordinator's store.
    """
    folder = f"bitnet_jax/ending/{next(_endings)}"
    with stopping_on_signals() as request:
        try:
            yield
        except BaseException as error:
            if jax.distributed.is_initialized():
                with suppress(RuntimeError):  # The coordinator's absence must not hide the error.
                    if is_stop(error) and not request.interrupts:  # The hosts have voted to stop.
                        _meet(folder)
                    else:
                        _post(folder, _describe(error))
            raise
        if jax.distributed.is_initialized():
            _meet(folder)


def _meet(folder: str) -> None:
    if is_primary():
        _post(folder, {})
        return
    with stopping_on_signals(defers=True):  # Leaving now would bring the first host down in the middle of its work.
        while not (posted := _coordinator().key_value_dir_get(folder)):
            time.sleep(_POLL_SECONDS)
    _raise_if_failed(json.loads(posted[0][1]))


def _post(folder: str, outcome: dict[str, Any]) -> None:
    _coordinator().key_value_set(f"{folder}/outcome", json.dumps(outcome), allow_overwrite=True)


def _coordinator() -> Any:
    return global_state.client  # JAX has no public name for it.


def _describe(error: BaseException) -> dict[str, Any]:
    message = str(error) if isinstance(error, errors.BitnetError) else f"it stopped with {error!r}."
    return {"error": type(error).__name__, "message": f"On host {global_state.process_id}: {message}"}


def _raise_if_failed(outcome: dict[str, Any]) -> None:
    if "error" not in outcome:
        return
    stops = {"KeyboardInterrupt": KeyboardInterrupt(), "SystemExit": SystemExit(143)}
    raise stops.get(outcome["error"]) or getattr(errors, outcome["error"], errors.BitnetError)(outcome["message"])


def _exchange(action: Callable[[], Any]) -> list[Any]:
    try:
        outcome: dict[str, Any] = {"result": action()}
    except errors.BitnetError as error:
        outcome = _describe(error)
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    longest = multihost_utils.process_allgather(np.int32(len(message))).max()
    gathered = multihost_utils.process_allgather(np.pad(message, (0, longest - len(message))))
    outcomes = [json.loads(row.tobytes().rstrip(b"\0")) for row in gathered]
    for outcome in outcomes:
        _raise_if_failed(outcome)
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
