"""What a run stores: its folder, lock, metrics and checkpoints."""
