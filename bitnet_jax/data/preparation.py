"""From the `data` and `tokenizer` settings to a corpus: found in the cache, or built there."""

import contextlib
import dataclasses
import logging
import math
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitnet_jax.config import DataConfig, TokenizerConfig
from bitnet_jax.config.data import check_data
from bitnet_jax.data import storage
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.encoding import encode_spans
from bitnet_jax.data.holdout import Holdout, hold_out
from bitnet_jax.data.identity import source_identity
from bitnet_jax.data.sources import Source, evaluation_source, resolve_sources
from bitnet_jax.data.spool import Spool
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizer_training import learn_bpe, learn_characters
from bitnet_jax.data.tokenizers import Tokenizer, fixed_tokenizer, tokenizer_from_files
from bitnet_jax.errors import InputError
from bitnet_jax.system.files import explain_write_errors, remove

log = logging.getLogger(__name__)

# How much text to read at first for each token of data.max_tokens. More is read if that proves too little.
_BYTES_PER_TOKEN = {"byte": 1, "char": 1}
_BYTES_PER_SUBWORD = 5


@dataclasses.dataclass(frozen=True)
class _Plan:
    train: list[Source]
    validation: list[Source]
    fraction: float
    token_limits: list[int | None]
    byte_limits: list[int | None]

    @property
    def weights(self) -> tuple[float, ...] | None:
        weights = tuple(source.weight for source in self.train if source.weight is not None)
        return weights if len(weights) > 1 else None


def prepare(data: DataConfig, tokenizer_config: TokenizerConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """The tokenized corpus. A `tokenizer` that is given is used in place of the one that the settings describe."""
    check_data(tokenizer_config, data)
    plan = _make_plan(data, tokenizer_config)
    _warn_of_unused_settings(data, tokenizer_config)
    tokenizer = tokenizer or fixed_tokenizer(tokenizer_config)
    root = storage.cache_root(data.cache_dir)
    with explain_write_errors(f"the token cache in {root}", "set data.cache_dir to another writable folder"):
        train = [source_identity(source, root, is_partial_read=data.max_tokens is not None) for source in plan.train]
        validation = [source_identity(source, root, is_partial_read=False) for source in plan.validation]
        entry = root / storage.key_of(train, validation, plan.fraction, plan.token_limits, plan.byte_limits)
        corpus = _find_corpus(entry, plan, tokenizer_config, tokenizer)
        if corpus is None:
            with storage.workspace(entry) as work:
                corpus = _find_corpus(entry, plan, tokenizer_config, tokenizer)  # built while this process waited
                corpus = corpus or _build(entry, work, plan, tokenizer_config, tokenizer)
        else:
            log.info(f"Using the token cache in {corpus.folder}.")
    if corpus.skipped_records:
        log.warning(f"Skipped {corpus.skipped_records:,} bad records, as data.skip_bad_records allows.")
    return corpus


def encode_files(paths: Sequence[str], data: DataConfig, tokenizer: Tokenizer) -> TokenStream:
    """All the text of `paths`, read with the options of `data`. The ids' folder is deleted with the stream."""
    source = evaluation_source(paths, data)
    with explain_write_errors(f"tokens in {tempfile.gettempdir()}", "set TMPDIR to a writable folder"):
        temporary = _TemporaryFolder()
        with contextlib.closing(Spool(source, temporary.path / "text")) as spool:
            whole = _read_and_split(spool, None, 0.0)
            stream = encode_spans(spool, whole.training_spans(whole.extent), tokenizer, temporary.path / "ids")
        remove(temporary.path / "text")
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
    if data.validation and data.validation_fraction != DataConfig.validation_fraction:
        log.warning("data.validation_fraction has no effect, as data.validation names the validation text.")


def _make_plan(data: DataConfig, tokenizer_config: TokenizerConfig) -> _Plan:
    train, validation = resolve_sources(data)
    fraction = 0.0 if validation else data.validation_fraction
    if data.max_tokens is None:
        return _Plan(train, validation, fraction, [None] * len(train), [None] * len(train))
    shares = [source.weight or 1.0 for source in train]
    limits = [max(int(data.max_tokens * share / sum(shares)), 2) for share in shares]
    bytes_per_token = _BYTES_PER_TOKEN.get(tokenizer_config.kind, _BYTES_PER_SUBWORD) / (1 - fraction)
    return _Plan(train, validation, fraction, [*limits], [math.ceil(limit * bytes_per_token) for limit in limits])


def _tokenizer_folder(entry: Path, plan: _Plan, config: TokenizerConfig) -> Path:
    settings = (config.vocab_size, config.sample_bytes, plan.weights) if config.kind == "bpe" else ()
    return entry / f"{config.kind}-{storage.key_of(*settings)}"


def _ids_folder(entry: Path, tokenizer: Tokenizer) -> Path:
    return entry / f"ids-{tokenizer.fingerprint[:32]}"


def _stored_tokenizer(folder: Path) -> Tokenizer | None:
    try:
        return tokenizer_from_files({path.name: path.read_bytes() for path in folder.iterdir()}, str(folder))
    except (FileNotFoundError, InputError):
        return None


def _find_corpus(entry: Path, plan: _Plan, config: TokenizerConfig, tokenizer: Tokenizer | None) -> Corpus | None:
    tokenizer = tokenizer or _stored_tokenizer(_tokenizer_folder(entry, plan, config))
    if tokenizer is None:
        return None
    folder = _ids_folder(entry, tokenizer)
    manifest = storage.read_record(folder / "manifest.json")
    if manifest is None:
        return None

    def streams(role: str, sources: list[Source]) -> dict[str, TokenStream]:
        return {
            source.name: TokenStream(folder / f"{role}-{index}", **manifest[role][index])
            for index, source in enumerate(sources)
        }

    train, validation = streams("train", plan.train), streams("validation", plan.validation or plan.train)
    if not all(stream.is_whole() for stream in (*train.values(), *validation.values())):
        return None
    return Corpus(tokenizer, train, plan.weights, validation, manifest["skipped"], folder, manifest["split_documents"])


def _build(entry: Path, work: Path, plan: _Plan, config: TokenizerConfig, tokenizer: Tokenizer | None) -> Corpus:
    with contextlib.ExitStack() as stack:

        def read(source: Source, name: str, limit: int | None, fraction: float) -> Holdout:
            spool = stack.enter_context(contextlib.closing(Spool(source, work / name)))
            return _read_and_split(spool, limit, fraction)

        train = [
            read(source, f"text-train-{index}", limit, plan.fraction)
            for index, (source, limit) in enumerate(zip(plan.train, plan.byte_limits, strict=True))
        ]
        validation = [
            read(source, f"text-validation-{index}", None, 0.0) for index, source in enumerate(plan.validation)
        ]
        tokenizer = tokenizer or _learn_tokenizer(
            _tokenizer_folder(entry, plan, config), work, plan, config, train, validation
        )
        if corpus := _find_corpus(entry, plan, config, tokenizer):
            return corpus
        target = _ids_folder(entry, tokenizer)
        if target.exists():
            log.warning(f"The token cache in {target} is damaged. Building it again.")
            remove(target)
        _encode_all(work / target.name, plan, tokenizer, train, validation)
    storage.publish(work / target.name, target)
    corpus = _find_corpus(entry, plan, config, tokenizer)
    assert corpus is not None
    return corpus


def _read_and_split(spool: Spool, limit: int | None, fraction: float) -> Holdout:
    holdout = hold_out(spool, _fill(spool, limit), fraction)
    if fraction and next(holdout.validation_spans(), None) is None:
        raise InputError(
            f"{spool.source.label} is too small to hold out any validation text. "
            "Add text, raise data.validation_fraction, or name files in data.validation."
        )
    return holdout


def _fill(spool: Spool, limit: int | None) -> int:
    """Read about `limit` bytes, and return how many to use. That doesn't depend on how far the spool has read ahead."""
    # One character more is read, so that the result equals `spool.size` only at the end of the source.
    spool.fill(limit and limit + 3)
    return spool.size if limit is None else spool.boundary(min(limit, spool.size))


def _learn_tokenizer(
    folder: Path, work: Path, plan: _Plan, config: TokenizerConfig, train: list[Holdout], validation: list[Holdout]
) -> Tokenizer:
    if stored := _stored_tokenizer(folder):
        return stored
    if config.kind == "bpe":
        tokenizer = learn_bpe(config, train, plan.weights)
    else:
        tokenizer = learn_characters([(holdout.spool, holdout.extent) for holdout in (*train, *validation)])
    partial = work / folder.name
    partial.mkdir(exist_ok=True)
    for name, content in tokenizer.to_files().items():
        (partial / name).write_bytes(content)
    remove(folder)
    storage.publish(partial, folder)
    return tokenizer


def _encode_all(
    folder: Path, plan: _Plan, tokenizer: Tokenizer, train: list[Holdout], validation: list[Holdout]
) -> None:
    held_out = [(whole.spool, whole.training_spans(whole.extent)) for whole in validation]
    held_out = held_out or [(holdout.spool, holdout.validation_spans()) for holdout in train]
    validation_streams = [
        encode_spans(spool, spans, tokenizer, folder / f"validation-{index}")
        for index, (spool, spans) in enumerate(held_out)
    ]
    train_streams = [
        _encode_training(holdout, tokenizer, folder / f"train-{index}", limit)
        for index, (holdout, limit) in enumerate(zip(train, plan.token_limits, strict=True))
    ]
    manifest = {
        "train": [_describe(stream) for stream in train_streams],
        "validation": [_describe(stream) for stream in validation_streams],
        "skipped": sum(holdout.spool.tally.skipped for holdout in (*train, *validation)),
        "split_documents": sum(holdout.split_documents() for holdout in train),
    }
    storage.write_record(folder / "manifest.json", manifest)


def _encode_training(holdout: Holdout, tokenizer: Tokenizer, folder: Path, max_tokens: int | None) -> TokenStream:
    spool, extent = holdout.spool, holdout.extent
    while True:
        stream = encode_spans(spool, holdout.training_spans(extent), tokenizer, folder, max_tokens)
        if max_tokens is None or len(stream) == max_tokens or extent == spool.size:
            return stream
        extent = _fill(spool, 2 * extent)


def _describe(stream: TokenStream) -> dict[str, Any]:
    return {name: getattr(stream, name) for name in ("dtype", "tokens", "documents", "text_bytes", "sha256")}
