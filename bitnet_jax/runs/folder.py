"""The run folder: what identifies a run, its config, its tokenizer and its summary."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bitnet_jax.config import Config, DistributedConfig, dump_config, parse_config
from bitnet_jax.data.tokenizer_loading import tokenizer_from_files
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.migrations.records import lacks_checksum, upgrade_run_record
from bitnet_jax.runs.lock import LEASE_FILE
from bitnet_jax.system.files import TEMPORARY_SUFFIX
from bitnet_jax.system.storage import Location, json_checksum, refuse_foreign_folder

# The version of the folder's layout, summary.json, sample.json and the rows of metrics.jsonl.
FORMAT_VERSION = 1
RECORD_VERSION = 3

_IGNORED_ENTRIES = {LEASE_FILE, ".DS_Store", ".ipynb_checkpoints", "lost+found"}


@dataclass(frozen=True)
class RunRecord:
    """run.json: what a resume checks or carries over, beyond the config."""

    data: dict[str, Any]
    tokenizer: str
    total_steps: int
    hardware: str
    compute: dict[str, Any]
    vocab_size: int | None = None
    """Set with model.init_from, like `conventions`: that model's embedding may have more rows than tokens."""
    conventions: dict[str, Any] | None = None
    base: dict[str, Any] | None = None
    """In a LoRA run, the fields of its `BaseIdentity`."""
    teacher: str | None = None
    """Its fingerprint."""
    config: str | None = None
    """config.yaml as it was written, so that an edit to that file shows."""
    summary_crc32: int | None = None
    source_context: int | None = None
    """That of model.init_from, which exports keep."""
    branch: dict[str, Any] | None = None
    """With run.branch_from, the fields of its `Branch`."""
    reference: str | None = None
    """In DPO or GRPO on a whole model, the fingerprint of model.init_from."""
    data_form: str = "text"
    code: Sequence[dict[str, Any]] = ()
    """The fingerprint of each version of the code that has trained it, oldest first."""

    @property
    def first_step(self) -> int:
        return self.branch["step"] if self.branch else 0

    @property
    def data_start(self) -> int:
        return self.branch["data_start"] if self.branch else 0


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @property
    def checkpoints(self) -> Location:
        return self.root / "checkpoints"

    @property
    def metrics(self) -> Location:
        return self.root / "metrics.jsonl"

    @property
    def exports(self) -> Location:
        return self.root / "exports"

    def is_run(self) -> bool:
        return (self.root / "run.json").exists()

    def refuse_foreign_content(self) -> None:
        refuse_foreign_folder(self.root, "run.json", "run.dir", "is not a run folder", _is_ignored)
        if self.is_run():
            self.read_record()

    def has_progress(self) -> bool:
        """False for a run that failed before it produced anything, which may start again with any config.

        A tune's step 0 doesn't count: the first step may be the one that runs out of memory.
        """
        if not self.is_run():
            return False
        if set(self.checkpoints.names()) - {"0", "0.partial"}:
            return True
        rows = self.metrics.read().splitlines() if self.metrics.exists() else []
        return any(not row.startswith(b'{"step": 0,') for row in rows)

    def start(self, record: RunRecord, config: Config, tokenizer: Tokenizer) -> None:
        self.checkpoints.remove()  # At most the step 0 of a start with other settings.
        # run.json comes first: if the process dies after it, the folder is still recognized as a run's.
        self.update(record, config)
        (self.root / "tokenizer").remove()
        for name, content in tokenizer.to_files().items():
            (self.root / "tokenizer" / name).write(content)

    def update(self, record: RunRecord, config: Config) -> None:
        # These settings belong to one launch. A rerun from config.yaml must not wait for hosts or take a lease over.
        run = dataclasses.replace(config.run, take_over=False)
        repeatable = dataclasses.replace(config, run=run, distributed=DistributedConfig(), implied=frozenset())
        text = dump_config(repeatable)
        self._write_record(dataclasses.replace(record, config=text, summary_crc32=None))
        (self.root / "config.yaml").write(text.encode())
        (self.root / "summary.json").remove()
        for name in filter(_is_temporary, self.root.names()):
            (self.root / name).remove()

    def read_record(self) -> RunRecord:
        file = self.root / "run.json"
        content = file.read_json(RECORD_VERSION)
        with suppress(TypeError):
            if lacks_checksum(content) or content.pop("crc32", None) == json_checksum(content):
                return RunRecord(**upgrade_run_record(content))
        raise InputError(f"{file} is damaged or not a run's. Restore it from a copy, or use another run.dir.")

    def _write_record(self, record: RunRecord) -> None:
        content = dataclasses.asdict(record)
        (self.root / "run.json").write_json(content | {"crc32": json_checksum(content)}, RECORD_VERSION)

    def read_config(self) -> Config:
        """The one that the run was last started with."""
        text = self.read_record().config
        return self.read_config_file() if text is None else parse_config(text, (self.root / "run.json").url)

    def read_config_file(self) -> Config:
        file = self.root / "config.yaml"
        if not file.exists():
            raise InputError(f"{file} is missing. Restore it from a copy of the run.")
        return parse_config(file.read().decode("utf-8-sig", errors="replace"), file.url)

    def read_tokenizer(self) -> Tokenizer:
        folder = self.root / "tokenizer"
        tokenizer = tokenizer_from_files({name: (folder / name).read() for name in folder.files()}, folder.url)
        if tokenizer.fingerprint != self.read_record().tokenizer:
            raise InputError(f"{folder} is not the tokenizer that this run was trained with. Restore it from a copy.")
        return tokenizer

    def read_summary(self) -> dict[str, Any] | None:
        file = self.root / "summary.json"
        if not file.exists():
            return None
        summary = file.read_json(FORMAT_VERSION)
        if self.read_record().summary_crc32 not in (None, json_checksum(summary)):
            raise InputError(f"{file} has changed since the run wrote it. Delete it, and the run writes it again.")
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write_record(dataclasses.replace(self.read_record(), summary_crc32=json_checksum(summary)))
        (self.root / "summary.json").write_json(summary, FORMAT_VERSION)


def _is_ignored(name: str) -> bool:
    return name in _IGNORED_ENTRIES or _is_temporary(name)


def _is_temporary(name: str) -> bool:
    ours = ("run.json", "config.yaml", "summary.json", "metrics.jsonl", "report.html", "sample.json", "wandb.json")
    is_ours = name.lstrip(".").startswith((*ours, "reference.npz", LEASE_FILE))
    return name.startswith(".") and is_ours and name.endswith(TEMPORARY_SUFFIX)
