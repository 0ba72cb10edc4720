"""Writing and reading a checkpoint's arrays with Orbax.

There are two items, "weights" and "trainer" (all else that a resume needs), so that a model loads without its
optimizer. Each is a flat dict by dotted path, which doesn't depend on any library's container classes.
"""

import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from bitnet_jax.config import CheckpointConfig
from bitnet_jax.errors import InputError, StorageError
from bitnet_jax.runs.manifest import CheckpointFolder
from bitnet_jax.system.storage import Location, reporting_write_errors

ITEMS = ("weights", "trainer")
_CLEAN_UP_PAUSES = (0, 0.5, 1.5)


def by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _handler() -> ocp.CompositeCheckpointHandler:
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for item in ITEMS:
        # Trained floats barely compress, and trying would take the CPU from training.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        registry.add(item, ocp.args.PyTreeSave, handler)
        registry.add(item, ocp.args.PyTreeRestore, handler)
    return ocp.CompositeCheckpointHandler(handler_registry=registry)


@contextmanager
def _without_wildcards(folder: Location) -> Iterator[Location]:
    """Orbax reads *, ? and [ in a path as a pattern, and silently saves a broken checkpoint. A symlink avoids that."""
    if not set(folder.url) & set("*?["):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        Path(links, "checkpoints").symlink_to(folder.url)
        yield Location(f"{links}/checkpoints")


def saved_names(folder: Location, item: str) -> set[str]:
    """The dotted paths of an item's arrays, from Orbax's own list of them."""
    listed = json.loads((folder / item / "_METADATA").read())["tree_metadata"]
    return {entry["key_metadata"][0]["key"] for entry in listed.values()}


def restore(folder: Location, **targets: Any) -> dict[str, Any]:
    """Read items shaped like `targets`: onto their shardings, whatever mesh saved them, or as NumPy without any."""

    def restore_args(leaf: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
        if leaf.sharding is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)

    flat = {item: by_path(target) for item, target in targets.items()}
    if odd := sorted(saved_names(folder, "weights") ^ set(flat["weights"])):
        raise InputError(
            f"{folder} was saved by a model with other parameters: only one of the two has {', '.join(odd[:4])}. "
            "Use the model's code and config.yaml as they were when it was trained."
        )
    request = {
        item: ocp.args.PyTreeRestore(leaves, jax.tree.map(restore_args, leaves)) for item, leaves in flat.items()
    }
    with ocp.Checkpointer(_handler()) as reader, _without_wildcards(folder) as source:
        stored = reader.restore(source.url, args=ocp.args.Composite(**request))
    return {
        item: jax.tree.unflatten(jax.tree.structure(target), [stored[item][path] for path in flat[item]])
        for item, target in targets.items()
    }


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    # Orbax may be named only in the traceback, or only by the folder that it was writing.
    return "orbax" not in logging.Formatter().format(record)


class CheckpointWriter:
    """Saves in the background, one checkpoint at a time. Every host calls it, and the first writes the manifests."""

    def __init__(
        self,
        checkpoints: CheckpointFolder,
        config: CheckpointConfig,
        latest_step: int | None,
        before_commit: Callable[[], None],
    ) -> None:
        self.latest_step = latest_step
        self._checkpoints, self._config, self._before_commit = checkpoints, config, before_commit
        self._is_primary = jax.process_index() == 0
        self._orbax = ocp.AsyncCheckpointer(_handler())
        self._committer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        # When one write fails and is reported, asyncio would print a traceback for each of the others.
        logging.getLogger("asyncio").addFilter(_is_not_a_failed_write)
        self._links = ExitStack()
        self._root = self._links.enter_context(_without_wildcards(checkpoints.root))

    def save(self, progress: dict[str, Any], **items: Any) -> None:
        """Return once the arrays have left the device, so that the next step may overwrite them."""
        self.wait()
        step = progress["step"]
        folder = self._checkpoints.folder(step)
        if step == self.latest_step:
            if self._is_primary:
                self._before_commit()
                self._checkpoints.amend(step, progress)
            return
        with reporting_write_errors(folder):
            if self._is_primary:
                self._checkpoints.begin(step)
            request = {item: ocp.args.PyTreeSave(by_path(tree)) for item, tree in items.items()}
            self._orbax.save(CheckpointFolder(self._root).folder(step).url, args=ocp.args.Composite(**request))
        self.latest_step = step
        self._pending = self._committer.submit(self._commit, step, progress)

    def check(self) -> None:
        """Raise if a background save has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        """Let a save in flight finish: it is good even if the run is ending in an error."""
        self._committer.shutdown()
        with suppress(Exception):  # Whatever failed has been reported by `wait`, or is the error in flight.
            self._orbax.close()
        self._links.close()

    def _commit(self, step: int, progress: dict[str, Any]) -> None:
        try:
            with reporting_write_errors(self._checkpoints.folder(step)):
                self._orbax.wait_until_finished()
                if self._is_primary:
                    self._before_commit()
                    self._checkpoints.seal(step, progress)
                    self._checkpoints.pin_requested(self._config.keep_steps)
                    self._checkpoints.prune(self._config.keep)
        except StorageError:
            # Give a full disk its space back. Orbax reports the first failure, and other writes may still be under way.
            for pause in _CLEAN_UP_PAUSES if self._is_primary else ():
                time.sleep(pause)
                with suppress(OSError):
                    self._checkpoints.discard_unfinished()
            raise
