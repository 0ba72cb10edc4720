"""`run.branch_from`: how it is written, and which settings a branch takes from its parent."""

import re

LEARNING_KEYS = (
    *("model.", "tokenizer.", "optimizer.", "distill.", "lora.", "dpo.", "grpo.", "run.seed"),
    *("train.batch_size", "train.convert", "train.float_steps", "train.ramp_steps", "train.objective"),
)
"""With the data and the length, these decide what a run learns. A resume keeps them, and a branch inherits them."""
COMPUTE_KEYS = ("model.matmul", "model.backward", "model.attention", "model.remat")
"""The exceptions: they only say how it is computed."""


def parent_and_step(branch_from: str) -> tuple[str, int | None]:
    """The folder's name may hold an @ too."""
    match = re.fullmatch(r"(.+)@([0-9]{1,10})", branch_from, re.DOTALL)
    return (match[1], int(match[2])) if match else (re.sub(r"@(best|last)?$", "", branch_from), None)
