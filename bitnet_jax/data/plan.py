"""What a corpus is to be made of: its sources, how much of each, and how text is held out."""

import dataclasses
import math
from pathlib import Path

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.config.data import HoldoutRule
from bitnet_jax.data.identity import source_identity
from bitnet_jax.data.sources import Source, resolve_sources
from bitnet_jax.data.storage import key_of

# How much text to read at first for each token of data.max_tokens. More is read if that proves too little.
_BYTES_PER_TOKEN = {"byte": 1, "char": 1}
BYTES_PER_SUBWORD = 5


@dataclasses.dataclass(frozen=True)
class CorpusPlan:
    tokenizer: TokenizerConfig
    train: list[Source]
    validation: list[Source]
    fraction: float
    rule: HoldoutRule
    token_limits: list[int | None]
    byte_limits: list[int | None]

    @staticmethod
    def of(data: DataConfig, tokenizer: TokenizerConfig) -> "CorpusPlan":
        train, validation = resolve_sources(data)
        fraction = 0.0 if validation else data.validation_fraction
        shares = [source.weight or 1.0 for source in train]
        limits = [data.max_tokens and max(int(data.max_tokens * share / sum(shares)), 2) for share in shares]
        bytes_per_token = _BYTES_PER_TOKEN.get(tokenizer.kind, BYTES_PER_SUBWORD) / (1 - fraction)
        byte_limits = [limit and math.ceil(limit * bytes_per_token) for limit in limits]
        return CorpusPlan(tokenizer, train, validation, fraction, data.holdout, limits, byte_limits)

    @property
    def weights(self) -> tuple[float, ...] | None:
        weights = tuple(source.weight for source in self.train if source.weight is not None)
        return weights if len(weights) > 1 else None

    @property
    def tokenizer_name(self) -> str:
        """That of a learned tokenizer's folder in the cache."""
        config = self.tokenizer
        settings = (config.vocab_size, config.sample_bytes, self.weights) if config.kind == "bpe" else ()
        return f"{config.kind}-{key_of(*settings)}"

    def cache_keys(self, root: Path) -> tuple[str, str | None]:
        """Its entry's name. Then that of the legacy rule's, which holds the same ids if it split no document."""
        is_limited = any(self.token_limits)
        train = [source_identity(source, root, is_partial_read=is_limited) for source in self.train]
        validation = [source_identity(source, root, is_partial_read=False) for source in self.validation]
        legacy = key_of(train, validation, self.fraction, self.token_limits, self.byte_limits)
        if self.rule == "legacy" or not (self.fraction or is_limited):
            return legacy, None
        return key_of(legacy, self.rule), None if is_limited else legacy
