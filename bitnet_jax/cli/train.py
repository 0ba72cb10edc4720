"""`bitnet-jax train`"""

from argparse import ArgumentParser, Namespace

from bitnet_jax.cli.arguments import add_config
from bitnet_jax.config import load_config
from bitnet_jax.errors import showable


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)


def run(arguments: Namespace) -> int:
    from bitnet_jax.data import check_sources

    config = load_config(arguments.config, arguments.overrides)
    check_sources(config.data)
    from bitnet_jax.training.distributed.hosts import is_primary
    from bitnet_jax.training.run import train

    result = train(config)
    if result.status == "diverged":
        return 1
    if is_primary():
        print(f"Run {result.status.replace('_', ' ')} at step {result.step}: {result.run_dir}")
        if (loss := result.best_val_loss) is not None:
            best = f"reward {-loss:z.4f}" if config.train.objective == "grpo" else f"loss {loss:.4f}"
            bits = result.best_val_bits_per_byte
            print(
                f"Best validation, at step {result.best_step}: {best}{f', {bits:.4f} bits per byte' if bits else ''}."
            )
            if config.train.objective == "grpo":
                _compare_with_the_start(result.run_dir, -loss)
        if result.sample is not None:
            print(f"\nSample:\n{showable(result.sample)}")
    return 0


def _compare_with_the_start(run_dir: object, best_reward: float) -> None:
    from bitnet_jax.reporting.history import read_rows
    from bitnet_jax.runs.folder import RunFolder
    from bitnet_jax.system.storage import Location

    first = next(read_rows(RunFolder(Location.of(str(run_dir))).metrics), {})
    if first.get("step") == 0:  # A branch has no such row.
        verdict = "" if best_reward > first["val_reward"] else " No checkpoint beats model.init_from."
        print(f"Before the first step: reward {first['val_reward']:z.4f}.{verdict}")
