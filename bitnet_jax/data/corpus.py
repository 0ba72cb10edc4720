"""A prepared corpus: its tokenizer and its token streams."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from bitnet_jax.data.records import RecordRows, RecordStream
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.system.storage import Location


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: dict[str, TokenStream]
    weights: tuple[float, ...] | None
    """One for each training stream, or None to draw from each in proportion to its size."""
    validation: dict[str, TokenStream]
    skipped_records: int
    folder: Path | Location
    split_documents: int = 0
    """How many documents are partly training text and partly validation text."""
    validation_overlap: dict[str, float] = field(default_factory=dict)
    """The share of each validation stream that also occurs in training."""
    whole_documents: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Of each training source's undivided documents: how many distinct ones are held out, and how many there are."""
    conventions: Conventions = Conventions()
    """Those that a model gets by training on it."""
    is_for_chat: bool = False
    """Whether the training text has conversations."""
    notes: Sequence[list[str]] = ()
    """What the reader says of each source's fields and records."""

    @property
    def has_records(self) -> bool:
        """Whether some of its rows hold whole records, which mustn't see one another."""
        return any(isinstance(stream, RecordStream) for stream in (*self.train.values(), *self.validation.values()))

    @property
    def opening_id(self) -> int:
        """The token that opens a document of plain text."""
        streams = (*self.train.values(), *self.validation.values())
        return next((stream.bos_id for stream in streams if stream.bos_id is not None), self.tokenizer.eos_id)

    @property
    def train_tokens(self) -> int:
        return sum(map(len, self.train.values()))

    @property
    def validation_tokens(self) -> int:
        return sum(map(len, self.validation.values()))

    @property
    def fingerprint(self) -> dict[str, str | int]:
        """Equal exactly when the training ids, the mixture's weights and the validation ids are."""
        return {
            "train_tokens": self.train_tokens,
            "tokens_sha256": _joint_sha256(self.train.values()),
            "weights": "by size" if self.weights is None else ":".join(map(str, whole_ratio(self.weights))),
            "validation_tokens": self.validation_tokens,
            "validation_sha256": _joint_sha256(self.validation.values()),
        }

    def samples_per_epoch(self, context: int) -> int:
        """How many rows cover the training text once."""
        return sum(row_count(stream, context) for stream in self.train.values())

    @property
    def needed_context(self) -> int:
        """The shortest that holds every record whole. 0 without records."""
        streams = (*self.train.values(), *self.validation.values())
        return max((stream.needed_context for stream in streams if isinstance(stream, RecordStream)), default=0)

    def with_record_streams(self, change: Callable[[RecordStream], RecordStream]) -> "Corpus":
        train, validation = (
            {name: change(stream) if isinstance(stream, RecordStream) else stream for name, stream in streams.items()}
            for streams in (self.train, self.validation)
        )
        return replace(self, train=train, validation=validation)

    def report_long_records(self, context: int) -> None:
        for role, streams in (("Training", self.train), ("Validation", self.validation)):
            for name, rows in _record_rows(streams, context).items():
                rows.report_long_records(f"{role} text ({name})")

    def token_counts(self, context: int) -> dict[str, int]:
        """Without the records that are left out. Only records have training tokens that aren't scored."""

        def count(streams: dict[str, TokenStream], kind: str) -> int:
            packed = _record_rows(streams, context)
            return sum(getattr(packed[name], kind) if name in packed else len(each) for name, each in streams.items())

        return {
            "train_tokens": count(self.train, "tokens"),
            "scored_train_tokens": count(self.train, "scored_tokens"),
            "validation_tokens": count(self.validation, "tokens"),
        }

    def packing_summary(self, context: int) -> dict[str, Any]:
        if not self.has_records:
            return {}
        train = [*_record_rows(self.train, context).values()]
        every = [*train, *_record_rows(self.validation, context).values()]
        return {
            **self.token_counts(context),
            "context": context,
            "records": sum(rows.records for rows in every),
            "records_over_context": sum(rows.too_long for rows in every),
            "context_for_all_records": self.needed_context,
            "row_fill": sum(rows.fill * len(rows) for rows in train or every) / max(sum(map(len, train or every)), 1),
        }

    def summary(self) -> dict[str, Any]:
        streams = [*self.train.values(), *self.validation.values()]
        text_tokens = sum(stream.tokens - stream.documents * (1 + (stream.bos_id is not None)) for stream in streams)
        shares = self.weights or [len(stream) for stream in self.train.values()]
        return {
            "documents": sum(stream.documents for stream in streams) - self.split_documents,
            "train_tokens": self.train_tokens,
            "validation_tokens": self.validation_tokens,
            "vocab_size": self.tokenizer.vocab_size,
            "bytes_per_token": sum(stream.text_bytes for stream in streams) / text_tokens,
            "tokens_sha256": self.fingerprint["tokens_sha256"],
            "skipped_records": self.skipped_records,
            "cache": str(self.folder),
            "train": {
                name: {"documents": stream.documents, "tokens": len(stream), "share": share / sum(shares)}
                for (name, stream), share in zip(self.train.items(), shares, strict=True)
            },
            "validation": {
                name: {"documents": stream.documents, "tokens": len(stream)} for name, stream in self.validation.items()
            },
            "validation_overlap": {name: round(share, 3) for name, share in self.validation_overlap.items()},
        }


def row_count(stream: TokenStream, context: int) -> int:
    return len(stream.rows(context)) if isinstance(stream, RecordStream) else -(-len(stream) // context)


def _record_rows(streams: dict[str, TokenStream], context: int) -> dict[str, RecordRows]:
    return {name: stream.rows(context) for name, stream in streams.items() if isinstance(stream, RecordStream)}


def whole_ratio(weights: Iterable[float]) -> list[int]:
    """The smallest whole numbers in the ratio of `weights` as they were typed: 0.75 and 0.25 give 3 and 1."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(weight.denominator for weight in exact))
    whole = [int(weight * scale) for weight in exact]
    return [weight // math.gcd(*whole) for weight in whole]


def _joint_sha256(streams: Iterable[TokenStream]) -> str:
    digests = [stream.sha256 for stream in streams]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
