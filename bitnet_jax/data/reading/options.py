"""What every reader shares: its options, its tally, and the handling of bad records."""

import dataclasses
import logging
import sys
from typing import NamedTuple

from bitnet_jax.data.files import InputFile
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.errors import InputError

log = logging.getLogger(__name__)

_SKIPS_SHOWN = 5

REPEATED = object()
"""The value of a key that a record has twice."""

Part = tuple[bytes, bool]
"""Some UTF-8 text, and whether it ends a document."""


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The settings of the same names in `data`."""

    format: str
    text_key: str
    separator: str | None
    delimiter: str | None
    quotes: bool | None
    encoding: str | None
    keep_line_ends: bool
    skip_bad_records: bool
    max_record_bytes: int
    prompt_key: str | None = None
    packing: str = "whole"
    form: str = "text"
    """The objective's form of data: text, pairs or prompts. `generate` reads questions."""
    needs_answer: bool = False
    """Whether the reward is `exact_answer`."""
    chosen_key: str = "chosen"
    rejected_key: str = "rejected"

    def format_of(self, file: InputFile) -> str:
        return file.format if self.format == "auto" else self.format

    @property
    def marks_prompts(self) -> bool:
        return bool(self.prompt_key) and self.packing == "legacy"

    @property
    def line_limit(self) -> int:
        """For `readline`: just enough to see that a record is too large."""
        return min(self.max_record_bytes + 1, sys.maxsize)


@dataclasses.dataclass
class Tally:
    skipped: int = 0
    file_bytes: int = 0
    """As stored, so before decompression."""
    warnings: set[str] = dataclasses.field(default_factory=set)
    marked_bad: int = 0
    fields: set[str] = dataclasses.field(default_factory=set)
    used_fields: set[str] = dataclasses.field(default_factory=set)
    """Only of records that are more than plain text."""

    def notes(self) -> list[str]:
        used = {key if key in self.fields else key.partition(".")[0] for key in self.used_fields} & self.fields
        # A table's column is also there in lower case.
        names = self.fields - {str(key).lower() for key in self.fields if str(key).lower() != key}
        used = {key for key in names if {key, str(key).lower()} & used}
        used_names, left = (", ".join(sorted(map(str, each))[:30]) for each in (used, names - used))
        fields = f"Fields used: {used_names}. Left out of the text: {left or 'none'}."
        return [fields] * bool(used) + [f"Records that are marked as bad, and left out: {self.marked_bad:,}."] * bool(
            self.marked_bad
        )


class BadRecord(Exception):
    """Says what is wrong with one record, and how to put it right."""


class MissingFieldError(InputError):
    """A whole file lacks a field that the settings name."""


class FileReading(NamedTuple):
    """The file that is being read, with the options and the tally that its reader needs."""

    path: str
    options: ReadOptions
    tally: Tally
    unit: str = "line"
    renderer: Renderer | None = None
    """Without one, no conversation is recognised."""
    is_table: bool = False
    """Whether every value is a string, as in CSV."""

    def error(self, place: int, problem: object, kind: type[InputError] = InputError) -> InputError:
        return kind(f"{self.path}, {self.unit} {place}: {problem}")

    def reject(self, place: int, problem: object) -> None:
        """Stop at a bad record, or count it if the user chose to go on."""
        if not self.options.skip_bad_records:
            raise self.error(place, f"{problem} To skip and count bad records, set data.skip_bad_records=true.")
        self.tally.skipped += 1
        if self.tally.skipped <= _SKIPS_SHOWN:
            log.warning(f"Skipping {self.error(place, problem)}")

    def warn(self, message: str) -> None:
        """Once for the file."""
        if (line := f"{self.path}: {message}") not in self.tally.warnings:
            self.tally.warnings.add(line)
            log.warning(line)

    @property
    def too_large(self) -> str:
        return (
            f"the record is larger than data.max_record_bytes={self.options.max_record_bytes:,}. "
            "Look for an unclosed quote or a wrong data.format, or raise the limit."
        )
