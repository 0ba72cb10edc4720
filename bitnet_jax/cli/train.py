"""`bitnet-jax train`"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from bitnet_jax.cli.arguments import add_config
from bitnet_jax.config import load_config
from bitnet_jax.errors import showable

if TYPE_CHECKING:
    from bitnet_jax import RunResult

_NOT_COMPARED = (
    "val_bits_per_byte",
    "val_tokens",
    "val_reference_",
    "val_chosen_reward",
    "val_rejected_reward",
    "val_loss/",
)


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)


def run(arguments: Namespace) -> int:
    from bitnet_jax.data.sources import check_sources

    config = load_config(arguments.config, arguments.overrides)
    check_sources(config.data)
    from bitnet_jax.training.hosts import is_primary
    from bitnet_jax.training.run import train

    result = train(config)
    if result.status == "diverged":
        return 1
    if is_primary():
        print(f"Run {result.status.replace('_', ' ')} at step {result.step}: {result.run_dir}")
        if (loss := result.best_val_loss) is not None:
            best = f"reward {-loss:z.4f}" if config.grpo.reward else f"loss {loss:.4f}"
            bits = result.best_val_bits_per_byte
            print(
                f"Best validation, at step {result.best_step}: {best}{f', {bits:.4f} bits per byte' if bits else ''}."
            )
            _print_before_and_after(result)
        if result.sample is not None:
            print(f"\nSample:\n{showable(result.sample)}")
    return 0


def _print_before_and_after(result: "RunResult") -> None:
    from bitnet_jax.reporting.history import read_rows
    from bitnet_jax.runs.folder import RunFolder
    from bitnet_jax.system.storage import Location

    rows = read_rows(RunFolder(Location.of(result.run_dir)).metrics)
    evaluations = {row["step"]: row for row in rows if "val_loss" in row}
    # If step 0 is the best, the last step shows what went wrong.
    before, after = evaluations.get(0, {}), evaluations.get(step := result.best_step or result.step, {})
    keys = [key for key in before if key.startswith(("val_", "task/")) and after.get(key) is not None]
    keys = [key for key in keys if not key.startswith(_NOT_COMPARED)]
    if keys := [key for key in keys if key != "val_loss" or "val_reward" not in keys]:
        print(f"Before and after tuning (steps 0 and {step}):")
        for key in keys:
            print(showable(f"  {key:<{max(map(len, keys))}}  {before[key]:z.4f} -> {after[key]:z.4f}"))
    if result.best_step == 0:
        print("No checkpoint beats model.init_from.")
