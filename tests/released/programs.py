"""Small programs that use only public names. record.py runs them on a release, and the tests run them on this code.

Paths are relative to a folder that holds the content of one of the archives.
"""

import json
from pathlib import Path

import numpy as np

import bitnet_jax

# Another CPU may round an activation to the next int8 code, so these allow for more than float32's own error.
# Many such roundings move a run's logits or losses by up to 3e-3, and an untrained model's outputs or a gradient by
# 9e-3. A lost norm moves the logits by 8e-3, and batches that are off by a row move the losses by 1.4e-2.
RUN_TOLERANCE = 5e-3
MODULE_TOLERANCE = 2e-2

RUNS = ("muon", "adamw", "lora")
MODELS = (
    *RUNS,
    "exports/hf",
    "exports/hf-latent",
    "exports/peft",
    "exports/q4.gguf",
    "exports/tq2.gguf",
    "exports/tq1.gguf",
)
IDS = [5, 17, 3, 20, 8, 8, 13, 2]
ABLATION = {
    "base": "configs/adamw.yaml",
    "settings": {"model.width": 8, "model.ffn": 8, "model.layers": 1, "train.steps": 4, "eval.every": 0},
    "arms": {"ternary": {}, "Float twin": {"model.weights": "float"}},
    "seeds": [0, 1],
    "baseline": "ternary",
    "compare": "final",
    "parallel": 1,
    "in_process": True,
    "dir": "ablation",
}
LATER_RUNS = ("taught", "chat", "branch", "dpo", "dpo-lora", "grpo", "lora")
LATER_MODELS = ("base", "floats", *LATER_RUNS, *(f"exports/{name}" for name in ("hf", "gguf", "hf-latent", "peft")))
LATER_ABLATION = {"base": "configs/chat.yaml", "arms": {"tuned": {}}, "in_process": True, "dir": "ablation"}


def outputs_of(name):
    model = bitnet_jax.load(name, precision="float32")
    if not Path("text/c.txt").exists():
        return {"logits": model.logits(IDS), "loss": model.evaluate(["text/chats.jsonl"]).loss}
    score = model.evaluate(["text/questions.jsonl" if name in ("adamw", "lora") else "text/c.txt"])
    return {"logits": model.logits(IDS), "loss": score.loss, "bits_per_byte": score.bits_per_byte}


def resumed(name):
    """The history of a run that is trained to its end. A tune's step 0 is newer than either archive."""
    is_first = Path("text/c.txt").exists()
    config = bitnet_jax.load_config(f"{name}/config.yaml" if is_first else f"configs/{name}.yaml", [f"run.dir={name}"])
    assert bitnet_jax.train(config).status == "completed"
    rows = [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]
    # Another CPU may sample other answers.
    keys = ("learning_rate", "tokens_seen", *("loss", "val_loss") * (name != "grpo"))
    return {key: np.array([row[key] for row in rows if key in row and row["step"]]) for key in keys}


def converted():
    result = bitnet_jax.convert("floats", "text/a.txt", "converted", tokens=1024, steps=4)
    return {"losses": np.array([result.loss_before, result.loss_after])}


def later_ablation():
    """The second seed is still to be trained."""
    runs = bitnet_jax.ablate(LATER_ABLATION, ["seeds=[0,1]"]).arms["tuned"].runs
    return {"losses": np.array([run.val_loss for run in runs])}


def ablation_table():
    arms = bitnet_jax.ablate(ABLATION).arms
    twin = arms["Float twin"]
    return {
        "final": np.array([arm.final.mean for arm in arms.values()]),
        "difference": np.array([twin.difference.mean, twin.difference.margin]),
        "verdict": np.array(twin.verdict),
        "run_dirs": np.array([Path(run.run_dir).parent.name for arm in arms.values() for run in arm.runs]),
    }
