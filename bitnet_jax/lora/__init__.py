"""LoRA: adapters on a frozen, packed base that runs a layer at a time."""
