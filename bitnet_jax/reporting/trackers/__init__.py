"""`run.trackers`: copies of metrics.jsonl in TensorBoard and in Weights & Biases."""

from bitnet_jax.reporting.trackers.feeding import Trackers, check_trackers, complete_trackers

__all__ = ["Trackers", "check_trackers", "complete_trackers"]
