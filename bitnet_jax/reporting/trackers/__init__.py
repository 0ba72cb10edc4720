"""`run.trackers`: copies of metrics.jsonl in TensorBoard and in Weights & Biases."""
