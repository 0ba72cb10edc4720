"""Building an entry of the token cache: read the text, hold some out, learn a tokenizer and encode."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bitnet_jax.config import TokenizerConfig
from bitnet_jax.data import storage
from bitnet_jax.data.encoding import encode_spans
from bitnet_jax.data.entry import MANIFEST, find_corpus, ids_name, learned_tokenizer
from bitnet_jax.data.holdout import Holdout, hold_out
from bitnet_jax.data.overlap import validation_overlap
from bitnet_jax.data.plan import BYTES_PER_SUBWORD, CorpusPlan
from bitnet_jax.data.prompts import without_marks
from bitnet_jax.data.rendering.framed import Form, plain_texts
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.sources import Source
from bitnet_jax.data.spool import Spool
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizer_loading import planned_vocab_size
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.data.tokenizers.bpe import train_bpe
from bitnet_jax.data.tokenizers.simple import collect_characters
from bitnet_jax.errors import InputError, StorageError
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.files import remove
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

_NOT_STORED = ("folder", "keep_alive", "drops_long")

_SAMPLE_BYTES = 4 << 20
# Generous, so that the room that ids need is never overstated.
_MOST_BYTES_PER_TOKEN = {"byte": 1, "char": 3}
_EXCERPT_BYTES = 2048


def build(entry: Path, work: Path, plan: CorpusPlan, tokenizer: Tokenizer | None) -> Tokenizer:
    """Put the ids in `entry`, by way of `work`. Returns the tokenizer, which is learned if none is given."""
    storage.write_record(entry / "sources.json", {"sources": [source.label for source in plan.train]})
    with contextlib.ExitStack() as stack:

        def open_spools(role: str, sources: list[Source]) -> list[Spool]:
            folders = (work / f"text-{role}-{index}" for index in range(len(sources)))
            spools = (
                Spool(*pair, plan.rule != "legacy", plan.reads_with) for pair in zip(sources, folders, strict=True)
            )
            return [stack.enter_context(contextlib.closing(spool)) for spool in spools]

        limited = list(zip(open_spools("train", plan.train), plan.byte_limits, strict=True))
        unlimited = [(spool, None) for spool in open_spools("validation", plan.validation)]
        _require_room(work, [*limited, *unlimited], plan, tokenizer)
        train = [_read_and_split(spool, limit, plan) for spool, limit in limited]
        validation = [hold_out(spool, spool.extent(None), 0.0) for spool, _ in unlimited]
        tokenizer = tokenizer or _learn_tokenizer(entry, work, plan, train, validation)
        if find_corpus(Location(str(entry)), plan, tokenizer):  # Only the stored tokenizer was damaged.
            return tokenizer
        target = entry / ids_name(tokenizer)
        if target.exists():
            log.warning(f"The token cache in {target} is damaged. Building it again.")
            remove(target)
        _encode_all(work / target.name, plan, tokenizer, train, validation)
    storage.publish(work / target.name, target)
    return tokenizer


def _require_room(
    work: Path, spools: list[tuple[Spool, int | None]], plan: CorpusPlan, tokenizer: Tokenizer | None
) -> None:
    """Going by the start of each source, since a file's size says little about the text in it."""
    kind = tokenizer.kind if tokenizer else plan.tokenizer.kind
    is_wide = (tokenizer.vocab_size if tokenizer else planned_vocab_size(plan.tokenizer)) >= 1 << 16
    needed = 0.0
    for spool, limit in spools:
        spool.fill(min(limit or _SAMPLE_BYTES, _SAMPLE_BYTES))
        text_bytes = min(spool.expected_size, limit or spool.expected_size)
        id_bytes = 4 if is_wide or spool.source.options.prompt_key else 2
        needed += text_bytes * (1 + id_bytes / _MOST_BYTES_PER_TOKEN.get(kind, BYTES_PER_SUBWORD))
    room = shutil.disk_usage(work).free + sum(path.stat().st_size for path in work.rglob("*"))
    if needed > room:
        raise StorageError(
            f"Building the token cache needs about {format_bytes(needed)} in {work.parent}, and there is room for "
            f"{format_bytes(room)}. Free some (see `bitnet-jax cache`), lower data.max_tokens, or set data.cache_dir "
            "to a larger disk. Or run `bitnet-jax prepare` on a machine that has one, with data.cache_dir=gs://..., "
            "and give this run the same."
        )


def _read_and_split(spool: Spool, limit: int | None, plan: CorpusPlan) -> Holdout:
    holdout = hold_out(spool, spool.extent(limit), plan.fraction, plan.rule)
    if plan.fraction and next(holdout.validation_spans(), None) is None:
        *_, is_record = next(holdout.training_spans(holdout.extent))
        if not is_record:
            raise InputError(
                f"{spool.source.label} is too small to hold out any validation text. "
                "Add text, name files in data.validation, or set data.validation_fraction=0."
            )
    return holdout


def _learn_tokenizer(
    entry: Path, work: Path, plan: CorpusPlan, train: list[Holdout], validation: list[Holdout]
) -> Tokenizer:
    if stored := learned_tokenizer(Location(str(entry)), plan):
        return stored
    if plan.tokenizer.kind == "bpe":
        tokenizer = learn_bpe(plan.tokenizer, train, plan.weights)
    else:
        tokenizer = learn_characters([(holdout.spool, holdout.extent) for holdout in (*train, *validation)])
    stand_in = plan.renderer.tokenizer
    tokenizer = tokenizer.with_template(stand_in.given_template, stand_in.added_tokens)
    partial = work / plan.tokenizer_name
    partial.mkdir(exist_ok=True)
    for name, content in tokenizer.to_files().items():
        (partial / name).write_bytes(content)
    remove(entry / partial.name)
    storage.publish(partial, entry / partial.name)
    return tokenizer


def _encode_all(
    folder: Path, plan: CorpusPlan, tokenizer: Tokenizer, train: list[Holdout], validation: list[Holdout]
) -> None:
    renderer = plan.renderer_for(tokenizer)
    held_out = [(whole, whole.training_spans(whole.extent)) for whole in validation]
    held_out = held_out or [(holdout, holdout.validation_spans()) for holdout in train]
    validation_streams = [
        encode_spans(holdout.spool, holdout.extent, spans, renderer, folder / f"validation-{index}")[0]
        for index, (holdout, spans) in enumerate(held_out)
    ]
    encoded = [
        _encode_training(holdout, renderer, folder / f"train-{index}", limit)
        for index, (holdout, limit) in enumerate(zip(train, plan.token_limits, strict=True))
    ]
    train_streams = [stream for stream, _ in encoded]
    manifest = {
        "train": [_describe(stream) for stream in train_streams],
        "validation": [_describe(stream) for stream in validation_streams],
        "skipped": sum(holdout.spool.tally.skipped for holdout in (*train, *validation)),
        "split_documents": sum(holdout.split_documents() for holdout in train),
        "whole_documents": [holdout.whole_documents() for holdout in train],
        "overlap": validation_overlap(train_streams, validation_streams, tokenizer.eos_id),
        "has_conversations": any(Form.CONVERSATION in forms for _, forms in encoded),
        "notes": [holdout.spool.tally.notes() for holdout in (*train, *validation)],
    }
    storage.write_record(folder / MANIFEST, manifest)


def _encode_training(
    holdout: Holdout, renderer: Renderer, folder: Path, max_tokens: int | None
) -> tuple[TokenStream, set[Form]]:
    spool, extent = holdout.spool, holdout.extent
    while True:
        stream, is_full = encode_spans(spool, extent, holdout.training_spans(extent), renderer, folder, max_tokens)
        if is_full and not stream.tokens:
            raise InputError(
                f"data.max_tokens leaves {spool.source.label} {max_tokens:,} tokens, too few for its first record. "
                "Records are never cut, so raise it."
            )
        if is_full or extent == spool.size:
            return stream, spool.forms(extent)
        extent = spool.extent(2 * extent)


def _describe(stream: TokenStream) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(stream) if field.name not in _NOT_STORED)
    return {name: value for name in names if (value := getattr(stream, name)) is not None}


def learn_bpe(config: TokenizerConfig, holdouts: Sequence[Holdout], weights: Sequence[float] | None) -> Tokenizer:
    """Train on excerpts from all over the training text, each source getting its share of the sample."""
    shares = weights or [holdout.extent for holdout in holdouts]
    sample = [
        excerpt
        for holdout, share in zip(holdouts, shares, strict=True)
        for excerpt in _excerpts(holdout, config.sample_bytes * share / sum(shares))
    ]
    log.info(f"Training a BPE vocabulary of {config.vocab_size:,} on {sum(map(len, sample)):,} characters.")
    return train_bpe(sample, config.vocab_size)


def learn_characters(texts: Sequence[tuple[Spool, int]]) -> Tokenizer:
    """Every character in the given number of bytes of each spool. Held-out text is included, so it can be scored."""
    return collect_characters(
        "".join(_texts(spool, spool.boundary(start), spool.boundary(min(start + (1 << 20), extent))))
        for spool, extent in texts
        for start in range(0, extent, 1 << 20)
    )


def _excerpts(holdout: Holdout, budget: float) -> Iterator[str]:
    """About `budget` bytes of the training text, evenly spread."""
    rate = budget / (holdout.extent * (1 - holdout.fraction))
    credit = 0.0
    for start, stop, *_ in holdout.training_spans(holdout.extent):
        for offset in range(start, stop, _EXCERPT_BYTES):
            size = min(_EXCERPT_BYTES, stop - offset)
            credit += rate * size
            if credit > 0:
                credit -= size
                yield from _texts(holdout.spool, offset, offset + size)


def _texts(spool: Spool, start: int, stop: int) -> list[str]:
    texts = plain_texts(spool.read(start, stop))
    return [*map(without_marks, texts)] if spool.source.options.marks_prompts else texts
