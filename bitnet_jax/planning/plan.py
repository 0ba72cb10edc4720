"""`plan`: check the request, choose, and write the config."""

import logging
import os
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bitnet_jax.config import Config, flatten, load_config
from bitnet_jax.config.loading import dump_changes
from bitnet_jax.config.schema import LENGTH_KEYS
from bitnet_jax.data.sources import check_sources
from bitnet_jax.errors import InputError
from bitnet_jax.planning.depths import keys_of, valid_depths
from bitnet_jax.runs.folder import RunFolder
from bitnet_jax.system.console import console_logging, format_duration
from bitnet_jax.system.files import explain_read_errors, explain_write_errors, replacing
from bitnet_jax.system.signals import stopping_on_signals
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

MOST_MINUTES = 60 * 24 * 365
LEAST_GAIN = 0.01
"""Of the loss, from four times the time. Below it, more time is said not to help."""
_HEADER = "# Written by `bitnet-jax plan`. Checksum {:08x}\n"
_NOT_PLANNED = ("model.init_from", "run.branch_from", "distill.teacher", "eval.tasks", "distributed.coordinator")


@dataclass(frozen=True)
class Plan:
    config: Config
    parameters: int
    tokens: int
    epochs: float
    seconds: float
    more_time_helps: bool

    def __str__(self) -> str:
        model, train = self.config.model, self.config.train
        lines = [
            f"Size: {self.parameters:,} parameters, in {model.layers} layer(s) of width {model.width}.",
            f"Tokens: {self.tokens:,}, in {train.steps:,} steps of {train.batch_size} x {model.context}.",
            f"Epochs: {self.epochs:.2f}, with a weight decay of {self.config.optimizer.weight_decay:g}.",
            f"Duration: about {format_duration(self.seconds)}.",
        ]
        return "\n".join(
            lines + ["More time wouldn't help with so little text. More text would."] * (not self.more_time_helps)
        )


@stopping_on_signals()
def plan(minutes: float, overrides: Iterable[str] = (), output: str | os.PathLike[str] = "plan.yaml") -> Plan:
    """Write the config with the lowest expected loss whose run takes `minutes` here. `overrides` hold as they are."""
    if not (isinstance(minutes, int | float) and 0 < minutes <= MOST_MINUTES):
        raise InputError(f"minutes must be above 0 and at most {MOST_MINUTES:,}, not {minutes!r}.")
    overrides, path = [overrides] if isinstance(overrides, str) else [*overrides], Path(output).expanduser()
    given = _checked(overrides)
    _refuse_other_content(path)
    from bitnet_jax.backends.tensors import parameter_count
    from bitnet_jax.planning.choosing import Planner
    from bitnet_jax.system.devices import explain_out_of_memory, find_devices

    with console_logging(), explain_out_of_memory():
        planner = Planner(overrides, given, find_devices(given.run.device), 60 * minutes)
        choice = planner.choose()
        if choice.seconds > 1.2 * planner.seconds:
            raise InputError(
                f"The shortest run takes about {format_duration(choice.seconds)} here. Give it more minutes."
            )
        gain = 1 - planner.best(4 * planner.seconds).loss / choice.loss
    config, corpus = choice.config, planner.text.corpus
    assert corpus
    has_dir = "run.dir" in keys_of(overrides)
    body = dump_changes(config if has_dir else config.with_settings({"run.dir": f"runs/{path.stem}"}), "scaled")
    with explain_write_errors(path, "give --output another file"), replacing(path) as partial:
        partial.write_text(_HEADER.format(zlib.crc32(body.encode())) + body, encoding="utf-8")
    parameters = parameter_count(config.model, corpus.tokenizer.vocab_size)
    return Plan(
        load_config(path),
        parameters,
        choice.tokens,
        choice.epochs,
        choice.seconds,
        gain > LEAST_GAIN or choice.epochs < 1,
    )


def _checked(overrides: list[str]) -> Config:
    for key in keys_of(overrides) & {*LENGTH_KEYS}:
        raise InputError(f"A plan chooses the length, so {key} can't be set. To set it, train with --config scaled.")
    config = next(iter(valid_depths(overrides, first=2)))
    for key in [
        *filter(flatten(config).get, _NOT_PLANNED),
        *["train.objective"] * (config.train.objective != "next_token"),
    ]:
        raise InputError(
            f"A plan is for plain pretraining on one host, so {key} can't be set. Use doctor --config to time it."
        )
    check_sources(config.data)
    return config


def _refuse_other_content(path: Path) -> None:
    """Only an unedited plan whose run hasn't begun is replaced: new timings would give that run another config."""
    if not path.exists():
        return
    with explain_read_errors(path, "Give --output a file."), path.open("rb") as file:
        header, body = file.readline(200), file.read(1 << 20)
    if header != _HEADER.format(zlib.crc32(body)).encode():
        raise InputError(f"{path} exists, and is no unedited plan. Nothing was changed. Give --output another file.")
    if RunFolder(root := Location.of(load_config(path).run.dir)).has_progress():
        raise InputError(
            f"The run of {path} has begun in {root}. Train with that file to go on, or give --output another."
        )
