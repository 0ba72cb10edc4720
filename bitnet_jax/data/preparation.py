"""From the `data` and `tokenizer` settings to a corpus: found in the cache, or built there."""

import contextlib
import dataclasses
import logging
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitnet_jax.config import Config, DataConfig, TokenizerConfig
from bitnet_jax.config.data import check_data
from bitnet_jax.data import storage
from bitnet_jax.data.building import build
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.encoding import encode_spans
from bitnet_jax.data.entry import find_corpus, upload
from bitnet_jax.data.holdout import MANY_DOCUMENTS, hold_out
from bitnet_jax.data.plan import TEMPLATE_DATE, CorpusPlan
from bitnet_jax.data.preference_rows import with_preference_rows
from bitnet_jax.data.rendering.conventions import Conventions
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.sources import evaluation_source
from bitnet_jax.data.spool import Spool
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizer_loading import fixed_tokenizer
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import StorageError
from bitnet_jax.system.files import explain_write_errors, remove
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

MUCH_OVERLAP = 0.2


def prepare_for(
    config: Config,
    form: str,
    tokenizer: Tokenizer | None,
    conventions: Conventions | None,
    resumes: dict[str, Any] | None = None,
) -> Corpus:
    """`prepare`, with the records in the objective's form of data."""
    options: Any = {"form": form, "reward": config.grpo.reward, "resumes": resumes}
    corpus = prepare(config.data, config.tokenizer, tokenizer, conventions, **options)
    return corpus if form == "text" else with_preference_rows(corpus, form, config.grpo.max_new_tokens)


def prepare(
    data: DataConfig,
    tokenizer_config: TokenizerConfig,
    tokenizer: Tokenizer | None = None,
    conventions: Conventions | None = None,
    *,
    form: str = "text",
    reward: str | None = None,
    resumes: dict[str, Any] | None = None,
) -> Corpus:
    """The tokenized corpus. A `tokenizer` that is given is used in place of the one that the settings describe.

    `conventions` are those of the model that is to be tuned. By default they are the tokenizer's. `resumes` is the
    fingerprint of a run's data, with which that run keeps the tokens that an earlier release made of its records.
    """
    check_data(tokenizer_config, data)
    plan = CorpusPlan.of(data, tokenizer_config, form, reward)
    _warn_of_unused_settings(data, tokenizer_config)
    tokenizer = tokenizer or fixed_tokenizer(tokenizer_config)
    plan = dataclasses.replace(plan, given_tokenizer=tokenizer, given_conventions=conventions)
    local, shared = storage.cache_roots(data)
    fix = f"set {'BITNET_JAX_CACHE' if shared else 'data.cache_dir'} to another writable folder"
    with explain_write_errors(f"the token cache in {local}", fix):
        root, (key, earlier_key, legacy_key) = shared or Location(str(local)), plan.cache_keys(local)
        entries = {earlier_key: False, **{legacy_key or earlier_key: bool(legacy_key)}}
        earlier = (find_corpus(root / name, plan, tokenizer, only_unsplit=each) for name, each in entries.items())
        is_current = key == earlier_key
        corpus = next((each for each in earlier if each and (is_current or _still_serves(each, resumes))), None)
        corpus = corpus or find_corpus(root / key, plan, tokenizer)
        if corpus:
            log.info(f"Using the token cache in {corpus.folder}.")
        else:
            corpus = _make(local / key, root / key, plan, tokenizer)
    for source, notes in zip((*plan.train, *plan.validation), corpus.notes, strict=False):
        for note in notes:
            log.info(f"{source.label}: {note}")
    if corpus.skipped_records:
        log.warning(f"Skipped {corpus.skipped_records:,} bad records, as data.skip_bad_records allows.")
    if corpus.conventions.chat_template and not plan.renderer.conventions.chat_template:
        log.warning(
            "The model has no chat template, so it gets `plain`. To choose, set tokenizer.chat_template=chatml."
        )
    has_template = corpus.has_records and corpus.conventions.chat_template
    if has_template and Renderer(corpus.tokenizer, corpus.conventions).asks_within_a_token():
        log.warning(
            "The chat template's prompt ends in white space that an answer's first word tokenizes differently, so a "
            "chat in another program starts from a token that training never has there. To avoid that, set "
            "tokenizer.chat_template to a copy whose generation prompt leaves that white space out."
        )
    _warn_of_weak_validation(corpus, plan)
    return corpus.with_record_streams(lambda each: dataclasses.replace(each, drops_long=data.long_records == "drop"))


def _still_serves(corpus: Corpus, resumes: dict[str, Any] | None) -> bool:
    """Whether an entry from before READER_VERSION 2 may be used. Only plain text is read as it was then."""
    is_plain = not (corpus.has_records or corpus.skipped_records or corpus.conventions.chat_template)
    return is_plain or corpus.fingerprint == resumes


def _make(local: Path, entry: Location, plan: CorpusPlan, tokenizer: Tokenizer | None) -> Corpus:
    """Build in `local`, and upload the result if `entry` is in a bucket."""
    if not entry.local:  # A bucket that can't be written to shows now, and not after hours of building.
        (entry / "started").write(b"")
    with storage.workspace(local) as work:
        built = find_corpus(Location(str(local)), plan, tokenizer)  # by another process, while this one waited
        tokenizer = built.tokenizer if built else build(local, work, plan, tokenizer)
        if not entry.local:
            upload(local, entry, plan, tokenizer)
        corpus = find_corpus(entry, plan, tokenizer)
    if corpus is None:
        raise StorageError(f"The token cache in {entry} was damaged as soon as it was written. Use another disk.")
    return corpus


def encode_files(
    paths: Sequence[str], data: DataConfig, tokenizer: Tokenizer, conventions: Conventions | None = None
) -> TokenStream:
    """All the text of `paths`, read with the options of `data`. The ids' folder is deleted with the stream."""
    source, renderer = evaluation_source(paths, data), Renderer(tokenizer, conventions or Conventions(), TEMPLATE_DATE)
    with explain_write_errors(f"tokens in {tempfile.gettempdir()}", "set TMPDIR to a writable folder"):
        temporary = _TemporaryFolder()
        with contextlib.closing(Spool(source, temporary.path / "text", renderer=renderer)) as spool:
            whole = hold_out(spool, spool.extent(None), 0.0)
            spans = whole.training_spans(whole.extent)
            stream, _ = encode_spans(spool, whole.extent, spans, renderer, temporary.path / "ids")
        remove(temporary.path / "text")
    for note in spool.tally.notes():
        log.info(note)
    if spool.tally.skipped:
        log.warning(f"Skipped {spool.tally.skipped:,} bad records, as data.skip_bad_records allows.")
    return dataclasses.replace(stream, keep_alive=temporary)


class _TemporaryFolder:
    """Removed when the last reference goes, without the ResourceWarning of TemporaryDirectory."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="bitnet-jax-"))
        weakref.finalize(self, remove, self.path)


def _warn_of_unused_settings(data: DataConfig, config: TokenizerConfig) -> None:
    """Warnings rather than errors: a preset may have set the value that the user's override leaves unused."""
    for key in ("vocab_size", "sample_bytes"):
        if config.kind != "bpe" and getattr(config, key) != getattr(TokenizerConfig, key):
            log.warning(f"tokenizer.{key} is for bpe, and has no effect with tokenizer.kind={config.kind}.")
    if data.validation and data.validation_fraction not in (0, DataConfig.validation_fraction):
        log.warning("data.validation_fraction has no effect, as data.validation names the validation text.")
    if data.holdout == "tail" and (data.validation or not data.validation_fraction):
        log.warning("data.holdout has no effect, as no training text is held out.")


def _warn_of_weak_validation(corpus: Corpus, plan: CorpusPlan) -> None:
    for source in plan.validation or plan.train:
        if (share := corpus.validation_overlap.get(source.name, 0)) >= MUCH_OVERLAP:
            log.warning(
                f"About {share:.0%} of the validation text from {source.label} also occurs in training, so its loss "
                "rewards memorizing. Remove what repeats, such as a licence, or name other text in data.validation."
            )
    for source in plan.train if plan.fraction else ():
        held, distinct = corpus.whole_documents.get(source.name, (0, 0))
        is_text = all(source.options.format_of(file) == "text" for file in source.files)
        if not len(corpus.validation[source.name]):
            within = " within data.max_tokens" if any(plan.token_limits) else ""
            log.warning(
                f"{source.label} has only one distinct record{within}, so none of it is held out for validation."
            )
        elif plan.rule == "legacy" and corpus.split_documents and not is_text:
            log.warning(
                f"data.holdout=legacy may cut the end off each record of {source.label}. A new run should use spread."
            )
        elif held and distinct < MANY_DOCUMENTS:
            log.warning(
                f"Validation takes {held} of the {distinct} distinct documents of {source.label}, so the model "
                "never learns from that text. To train on them all, set data.validation_fraction=0."
            )
