"""How a run ended: summary.json, and what `train` returns."""

import hashlib
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from bitnet_jax.core.model import Tree
from bitnet_jax.runs.checkpoints import by_path
from bitnet_jax.system.devices import device_name
from bitnet_jax.system.storage import Location
from bitnet_jax.system.version import __version__
from bitnet_jax.training.monitoring.progress import Progress
from bitnet_jax.training.plan import TrainingPlan

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "sentencepiece", "tensorstore", "numpy")


@dataclass(frozen=True)
class RunResult:
    """The fields of summary.json, with the run's folder and the text that it wrote at the end."""

    run_dir: Path | str
    status: str
    step: int
    total_steps: int
    tokens_seen: int
    parameters: int
    skipped_updates: int
    val_loss: float | None
    val_bits_per_byte: float | None
    best_step: int | None
    best_val_loss: float | None
    best_val_bits_per_byte: float | None
    checkpoint_step: int | None
    weights_sha256: str
    precision: str
    matmul: str
    backward: str
    attention: str
    kernels: str | None
    unroll: bool
    mesh: dict[str, int]
    devices: list[str]
    versions: dict[str, str]
    sample: str | None = None

    @staticmethod
    def of(root: Location, summary: dict[str, Any]) -> "RunResult":
        return RunResult(run_dir=root.local or root.url, **summary)


def summarize(
    status: str, plan: TrainingPlan, progress: Progress, checkpoint_step: int | None, params: Tree
) -> dict[str, Any]:
    config = plan.config
    carried = (
        "skipped_updates",
        "val_loss",
        "val_bits_per_byte",
        "best_step",
        "best_val_loss",
        "best_val_bits_per_byte",
    )
    return {
        "status": status,
        "step": progress.step,
        "total_steps": plan.total_steps,
        "tokens_seen": progress.step * config.train.batch_size * config.model.context,
        "parameters": plan.parameter_count,
        **{name: getattr(progress, name) for name in carried},
        "checkpoint_step": checkpoint_step,
        "weights_sha256": weights_sha256(params),
        **plan.compute.summary,
        "mesh": dict(plan.mesh.shape),
        "devices": [f"{device.platform}:{device.id} {device_name(device)}" for device in plan.mesh.devices.flat],
        "versions": versions(),
    }


def weights_sha256(params: Tree) -> str:
    """Of each array's name and float32 bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name, array in sorted(by_path(params).items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(array, "<f4").data)
    return digest.hexdigest()


def versions() -> dict[str, str]:
    ours = {"bitnet_jax": __version__, "python": platform.python_version()}
    return ours | {library: metadata.version(library) for library in _LIBRARIES}
