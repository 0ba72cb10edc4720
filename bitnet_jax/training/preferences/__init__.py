"""DPO and GRPO: where their batches come from, and how they are validated. Their losses are in `preference_losses`."""
