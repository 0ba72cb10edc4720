"""`python -m experiments.probe`. The probe itself is imported only once Ctrl-C is handled."""

import sys
from collections.abc import Sequence

from bitnet_jax.system.signals import die_of_stray_signals, run_command


def run(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        from bitnet_jax.system.console import console_logging
        from experiments.probe.command import carry_out, parse

        with console_logging():
            return carry_out(parse(argv))

    return run_command(command, resumable=True)


if __name__ == "__main__":
    die_of_stray_signals()
    sys.exit(run())
