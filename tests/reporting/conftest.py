import os

# Before wandb loads: no test may reach its servers.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
