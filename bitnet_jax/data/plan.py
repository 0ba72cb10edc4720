"""What a corpus is to be made of: its sources, how much of each, and how text is held out."""

import dataclasses
import functools
import math
from datetime import datetime
from pathlib import Path

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.config.data import HoldoutRule
from bitnet_jax.data.chat_templates import BUILT_IN
from bitnet_jax.data.identity import source_identity
from bitnet_jax.data.reading.fields import spelled_tokens
from bitnet_jax.data.rendering import Conventions, Renderer, conventions_of
from bitnet_jax.data.sources import Source, resolve_sources
from bitnet_jax.data.storage import key_of
from bitnet_jax.data.tokenizers import Tokenizer, with_chat_template
from bitnet_jax.data.tokenizers.simple import ByteTokenizer

# How much text to read at first for each token of data.max_tokens. More is read if that proves too little.
_BYTES_PER_TOKEN = {"byte": 1, "char": 1}
BYTES_PER_SUBWORD = 5
TEMPLATE_DATE = datetime(2024, 7, 26)
"""For templates that write today's date. With the real one, a run would have other tokens on another day."""


@dataclasses.dataclass(frozen=True)
class CorpusPlan:
    tokenizer: TokenizerConfig
    train: list[Source]
    validation: list[Source]
    fraction: float
    rule: HoldoutRule
    token_limits: list[int | None]
    byte_limits: list[int | None]
    is_legacy: bool
    """Whether records are packed, and text is framed, as release 0.1.0 did it."""
    given_tokenizer: Tokenizer | None = None
    given_conventions: Conventions | None = None

    @staticmethod
    def of(
        data: DataConfig, tokenizer: TokenizerConfig, objective: str = "next_token", reward: str | None = None
    ) -> "CorpusPlan":
        def for_objective(source: Source) -> Source:
            options = dataclasses.replace(source.options, objective=objective, needs_answer=reward == "exact_answer")
            return dataclasses.replace(source, options=options)

        train, validation = ([*map(for_objective, own)] for own in resolve_sources(data))
        fraction = 0.0 if validation else data.validation_fraction
        shares = [source.weight or 1.0 for source in train]
        limits = [data.max_tokens and max(int(data.max_tokens * share / sum(shares)), 2) for share in shares]
        bytes_per_token = _BYTES_PER_TOKEN.get(tokenizer.kind, BYTES_PER_SUBWORD) / (1 - fraction)
        byte_limits = [limit and math.ceil(limit * bytes_per_token) for limit in limits]
        is_legacy = data.packing == "legacy"
        return CorpusPlan(tokenizer, train, validation, fraction, data.holdout, limits, byte_limits, is_legacy)

    @functools.cached_property
    def renderer(self) -> Renderer:
        """For framing alone. A tokenizer that is yet to be learned will have the special tokens of `byte`."""
        return self.renderer_for(
            self.given_tokenizer or with_chat_template(ByteTokenizer(), self.tokenizer.chat_template)
        )

    @property
    def reads_with(self) -> Renderer | None:
        return None if self.is_legacy else self.renderer

    def renderer_for(self, tokenizer: Tokenizer) -> Renderer:
        if self.is_legacy:
            own = (
                dataclasses.replace(conventions_of(tokenizer), bos_id=None)
                if tokenizer.given_template
                else Conventions()
            )
            return Renderer(tokenizer, self.given_conventions or own)
        conventions = self.given_conventions or conventions_of(tokenizer)
        if variables := conventions.template_variables:  # Exports name the end of text so, also where it was changed.
            conventions = dataclasses.replace(
                conventions, template_variables={**variables, "eos_token": tokenizer.eos_token}
            )
        return Renderer(tokenizer, conventions, TEMPLATE_DATE)

    @property
    def weights(self) -> tuple[float, ...] | None:
        weights = tuple(source.weight for source in self.train if source.weight is not None)
        return weights if len(weights) > 1 else None

    @property
    def tokenizer_name(self) -> str:
        """That of a learned tokenizer's folder in the cache."""
        config = self.tokenizer
        settings = (config.vocab_size, config.sample_bytes, self.weights) if config.kind == "bpe" else ()
        return f"{config.kind}-{key_of(*settings, *filter(None, [self.renderer.tokenizer.given_template]))}"

    def cache_keys(self, root: Path) -> tuple[str, str | None]:
        """Its entry's name. Then that of the legacy rule's, which holds the same ids if it split no document."""
        is_limited = any(self.token_limits)
        train = [source_identity(source, root, is_partial_read=is_limited) for source in self.train]
        validation = [source_identity(source, root, is_partial_read=False) for source in self.validation]
        legacy = key_of(train, validation, self.fraction, self.token_limits, self.byte_limits)
        legacy = key_of(legacy, framing) if (framing := self._framing()) else legacy
        if self.rule == "legacy" or not (self.fraction or is_limited):
            return legacy, None
        return key_of(legacy, self.rule), None if is_limited else legacy

    def _framing(self) -> dict[str, object]:
        """What may make the ids differ from those of release 0.1.0. If nothing does, its caches still serve."""
        if self.is_legacy:
            return {}
        renderer, framing = self.renderer, dict[str, object]()
        if renderer.conventions.bos_id is not None:
            framing["bos_id"] = renderer.conventions.bos_id
        conventions = renderer.for_conversations()
        for source in (*self.train, *self.validation):
            options = source.options
            tables = [file for file in source.files if options.format_of(file) != "text"]
            # That release would have skipped a conversation here, where otherwise it stopped at one.
            may_differ = options.skip_bad_records or any(file.is_among_text for file in tables)
            is_framed = options.prompt_key or spelled_tokens(options, renderer)
            if options.objective != "next_token":  # Whether there is a template decides how a prompt is read.
                has_template = renderer.conventions.chat_template is not None
                framing["objective"] = options.objective, options.needs_answer, has_template
            if tables and (may_differ or is_framed or conventions.chat_template != BUILT_IN["plain"]):
                ends = sorted(renderer.stop_tokens | {renderer.template.turn_end or renderer.tokenizer.eos_token})
                framing["records"] = conventions.chat_template, conventions.template_variables, ends
        return framing
