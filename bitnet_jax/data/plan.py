"""What a corpus is to be made of, and the cache key that follows from that."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import time
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.config.data import HoldoutRule
from bitnet_jax.data.chat_templates import BUILT_IN, with_defaults, with_own_prompt
from bitnet_jax.data.files import InputFile
from bitnet_jax.data.reading.fields import spelled_tokens
from bitnet_jax.data.rendering.conventions import Conventions, conventions_of
from bitnet_jax.data.rendering.probing import ANSWER, OTHER, QUESTION
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.sources import Source, resolve_sources
from bitnet_jax.data.storage import key_of, read_record, write_record
from bitnet_jax.data.tokenizer_loading import with_chat_template
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.data.tokenizers.simple import ByteTokenizer
from bitnet_jax.migrations.records import STORED_FORMS
from bitnet_jax.system.console import showing_progress

# How much text to read at first for each token of data.max_tokens. More is read if that proves too little.
_BYTES_PER_TOKEN = {"byte": 1, "char": 1}
BYTES_PER_SUBWORD = 5
TEMPLATE_DATE = datetime(2024, 7, 26)
"""For templates that write today's date. With the real one, a run would have other tokens on another day."""
READER_VERSION = 2
"""Raise it whenever the same records would give other tokens."""
log = logging.getLogger(__name__)
ALWAYS_HASHED_BYTES = 256 << 20
# A file this fresh could be written to again without a change in its time stamps.
SETTLING_SECONDS = 3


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
    def of(data: DataConfig, tokenizer: TokenizerConfig, form: str = "text", reward: str | None = None) -> "CorpusPlan":
        def in_form(source: Source) -> Source:
            options = dataclasses.replace(source.options, form=form, needs_answer=reward == "exact_answer")
            return dataclasses.replace(source, options=options)

        train, validation = ([*map(in_form, own)] for own in resolve_sources(data))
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
        defaults = json.loads(self.tokenizer.chat_template_kwargs or "{}")
        template = with_defaults(conventions.chat_template, defaults, "tokenizer.chat_template_kwargs")
        return Renderer(tokenizer, dataclasses.replace(conventions, chat_template=template), TEMPLATE_DATE)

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

    def cache_keys(self, root: Path) -> tuple[str, str, str | None]:
        """Its entry's name. Then the names that earlier releases gave it: with its holdout rule, and the legacy rule.

        The legacy rule's entry holds the same ids if it split no document.
        """
        is_limited, sources = any(self.token_limits), (*self.train, *self.validation)
        train = [source_identity(source, root, is_partial_read=is_limited) for source in self.train]
        validation = [source_identity(source, root, is_partial_read=False) for source in self.validation]
        legacy = key_of(train, validation, self.fraction, self.token_limits, self.byte_limits)
        legacy = key_of(legacy, framing) if (framing := self._framing()) else legacy
        has_own_rule = self.rule != "legacy" and (self.fraction or is_limited)
        earlier = key_of(legacy, self.rule) if has_own_rule else legacy
        has_tables = any(each.options.format_of(file) != "text" for each in sources for file in each.files)
        key = key_of(earlier, READER_VERSION) if has_tables and not self.is_legacy else earlier
        return key, earlier, legacy if has_own_rule and not is_limited else None

    def _framing(self) -> dict[str, object]:
        """What may make the ids differ from those of release 0.1.0. If nothing does, its caches still serve."""
        if self.is_legacy:
            return {}
        renderer, framing = self.renderer, dict[str, object]()
        if renderer.conventions.bos_id is not None:
            framing["bos_id"] = renderer.conventions.bos_id
        for source in (*self.train, *self.validation):
            options = source.options
            tables = [file for file in source.files if options.format_of(file) != "text"]
            # That release would have skipped a conversation here, where otherwise it stopped at one.
            may_differ = options.skip_bad_records or any(file.is_among_text for file in tables)
            is_framed = options.prompt_key or spelled_tokens(options, renderer)
            if options.form != "text":  # Whether there is a template decides how a prompt is read.
                has_template = renderer.conventions.chat_template is not None
                framing["objective"] = STORED_FORMS[options.form], options.needs_answer, has_template
            if tables and (may_differ or is_framed or self._chat_framing[0] != BUILT_IN["plain"]):
                framing["records"] = self._chat_framing
        return framing

    @functools.cached_property
    def _chat_framing(self) -> tuple[object, ...]:
        """The same once a run has stored its conventions, so that a resume finds the entry that its start built."""
        conventions, probe = self.renderer.for_conversations(), self.renderer.template.probe
        template = str(conventions.chat_template)
        after_answer = (probe.tried([QUESTION, ANSWER]) or "").rpartition(OTHER)[2]
        first_end = probe.special.pattern.findall(after_answer)[:1]
        ends = sorted(
            {*first_end, *(self.renderer.stop_tokens - {*probe.turn_ends}), self.renderer.tokenizer.eos_token}
        )
        asks = self.train[0].options.form == "prompts"
        return template if asks else with_own_prompt(template), conventions.template_variables, ends


def source_identity(source: Source, root: Path, *, is_partial_read: bool) -> list[Any]:
    """Changes whenever the documents would. `is_partial_read` means that only the files' start is needed."""
    kinds = key_of([(file.format, file.is_named) for file in source.files])
    options = dataclasses.asdict(source.options)
    for name in ("packing", "form", "needs_answer"):  # `CorpusPlan` adds them, where they make a difference.
        del options[name]
    for name in ("prompt_key", "chosen_key", "rejected_key"):  # Stored caches have keys that lack these.
        if options[name] == getattr(DataConfig, name):
            del options[name]
    return [options, kinds, _content_key(source, root, is_partial_read)]


def _content_key(source: Source, root: Path, is_partial_read: bool) -> str:
    files = source.files
    if sum(file.size or 0 for file in files if file.is_local) <= ALWAYS_HASHED_BYTES:
        return _hash_files(files, is_partial_read)
    if is_partial_read:
        newest = max(file.changed_at for file in files)
        time.sleep(min(max(newest + SETTLING_SECONDS - time.time(), 0), SETTLING_SECONDS))
        return key_of([(file.path, file.stamp or uuid.uuid4().hex) for file in files])
    memo = root / "digests" / f"{key_of([(file.path, file.stamp) for file in files])}.json"
    if known := read_record(memo):
        return str(known["key"])
    settled = all(file.stamp and file.changed_at < time.time() - SETTLING_SECONDS for file in files)
    key = _hash_files(files, is_partial_read)
    if settled:
        write_record(memo, {"key": key})
    return key


def _hash_files(files: tuple[InputFile, ...], is_partial_read: bool) -> str:
    digests, done = [], 0
    with showing_progress("Checking", sum(file.size or 0 for file in files)) as report:
        for file in files:
            if not file.is_local and file.stamp:
                digests.append(key_of(file.path, file.stamp))
            elif not file.is_local and is_partial_read:
                log.warning(f"The server can't tell whether {file.path} has changed, so it is read again each time.")
                digests.append(uuid.uuid4().hex)
            else:
                digest = hashlib.sha256()
                with file.open() as handle:
                    while block := handle.read(1 << 20):
                        digest.update(block)
                        done += len(block)
                        report(done)
                digests.append(digest.hexdigest())
    return key_of(digests)
