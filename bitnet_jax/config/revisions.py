"""What the presets of release 0.1.0 said where today's differ, so that what began with one can go on with it."""

# Each value is written as in an override. Today's preset must spell out each of these keys.
FIRST_PRESETS = {
    "shakespeare_cpu": {"optimizer.name": "muon", "optimizer.beta1": "0.9", "model.quantizer": "absmean"},
    "shakespeare_gpu": {"train.steps": "5000", "model.dropout": "0.2"},
    "bitnet_135m": {
        "optimizer.name": "adamw",
        "optimizer.lr": "3e-3",
        "optimizer.schedule": "cosine",
        "model.quantizer": "absmean",
    },
    "bitnet_2b4t": {"optimizer.lr": "1.2e-3"},
    "smollm2_ternary": {"model.scale_group": "null", "train.convert": "false", "train.ramp_steps": "1000"},
}
