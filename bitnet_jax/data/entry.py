"""A finished entry of the token cache, on this machine or in a bucket: finding a corpus there, and uploading one."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from bitnet_jax.data import storage
from bitnet_jax.data.corpus import Corpus
from bitnet_jax.data.flags import FIELD_BYTE
from bitnet_jax.data.overlap import validation_overlap
from bitnet_jax.data.plan import CorpusPlan
from bitnet_jax.data.records import RecordStream, read_record
from bitnet_jax.data.rendering.renderer import Renderer
from bitnet_jax.data.streams import TokenStream
from bitnet_jax.data.tokenizer_loading import tokenizer_from_files
from bitnet_jax.data.tokenizers.base import Tokenizer
from bitnet_jax.errors import InputError
from bitnet_jax.system.console import showing_progress
from bitnet_jax.system.files import InUse
from bitnet_jax.system.storage import Location

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
_OVERLAP = "overlap.json"
_UPLOADS_AT_ONCE = 16
_SAMPLE_TOKENS, _TURN_TOKENS = 1 << 18, 96


def ids_name(tokenizer: Tokenizer) -> str:
    return f"ids-{tokenizer.fingerprint[:32]}"


def learned_tokenizer(entry: Location, plan: CorpusPlan) -> Tokenizer | None:
    """None if there is none, or it is damaged. Its ids' folder is named after its hash, which shows any change."""
    folder = entry / plan.tokenizer_name
    try:
        tokenizer = tokenizer_from_files({name: (folder / name).read() for name in folder.files()}, folder.url)
    except (FileNotFoundError, InputError):
        return None
    has_ids = any((place / ids_name(tokenizer)).exists() for place in (entry, entry / "building"))
    return tokenizer if has_ids else None


def find_corpus(
    entry: Location, plan: CorpusPlan, tokenizer: Tokenizer | None, *, only_unsplit: bool = False
) -> Corpus | None:
    """None if it isn't there, or is damaged."""
    in_use = InUse(entry.local) if entry.local and entry.exists() else None
    tokenizer = tokenizer or learned_tokenizer(entry, plan)
    if tokenizer is None:
        return None
    folder = (entry.local or entry) / ids_name(tokenizer)
    manifest = storage.read_record(folder / MANIFEST)
    if manifest is None or (only_unsplit and manifest["split_documents"]):
        return None

    def open_stream(role: str, index: int) -> TokenStream:
        kind = RecordStream if "index_sha256" in manifest[role][index] else TokenStream
        return kind(folder / f"{role}-{index}", **manifest[role][index], keep_alive=in_use)

    train, validation = (
        {source.name: open_stream(role, index) for index, source in enumerate(sources)}
        for role, sources in (("train", plan.train), ("validation", plan.validation or plan.train))
    )
    if not all(stream.is_whole() for stream in (*train.values(), *validation.values())):
        return None
    overlap = (manifest if "overlap" in manifest else storage.read_record(folder / _OVERLAP) or {}).get("overlap")
    if overlap is None:  # Release 0.1.0 built it.
        overlap = validation_overlap(train.values(), [*validation.values()], tokenizer.eos_id)
        with suppress(OSError):
            storage.write_record(Path(f"{folder}/{_OVERLAP}"), {"overlap": overlap})
    renderer = plan.renderer_for(tokenizer)
    is_for_chat = manifest.get("has_conversations") or tokenizer.given_template
    return Corpus(
        *(tokenizer, train, plan.weights, validation, manifest["skipped"], folder, manifest["split_documents"]),
        validation_overlap=dict(zip(validation, overlap, strict=True)),
        whole_documents=dict(zip(train, manifest.get("whole_documents", ()), strict=False)),
        conventions=renderer.for_conversations(_last_turns(train.values(), renderer))
        if is_for_chat
        else renderer.conventions,
        is_for_chat=bool(manifest.get("has_conversations")),
        notes=manifest.get("notes", ()),
    )


def _last_turns(streams: Iterable[TokenStream], renderer: Renderer) -> Iterator[tuple[str, str]]:
    """The end of the last prompt and the start of its answer, in each stream's first records."""
    for stream in (each for each in streams if isinstance(each, RecordStream)):
        tokens = stream.read(0, _SAMPLE_TOKENS)
        for ids, scored in read_record(tokens[tokens & FIELD_BYTE == 0]).sequences:
            for start in np.flatnonzero(scored[1:] > scored[:-1])[-1:].tolist():
                yield renderer.spell(ids[: start + 1][-_TURN_TOKENS:]), renderer.spell(ids[start + 1 :][:_TURN_TOKENS])


def upload(local: Path, shared: Location, plan: CorpusPlan, tokenizer: Tokenizer) -> None:
    """The manifest goes last, so that other hosts see the entry only once it is whole."""
    manifest = local / ids_name(tokenizer) / MANIFEST
    folders = local / plan.tokenizer_name, manifest.parent
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and path != manifest]
    log.info(f"Uploading the token cache to {shared}.")

    def put(path: Path) -> int:
        (shared / path.relative_to(local).as_posix()).write(content := path.read_bytes())
        return len(content)

    (shared / ids_name(tokenizer) / MANIFEST).remove()
    pool, done = ThreadPoolExecutor(_UPLOADS_AT_ONCE), 0
    try:
        with showing_progress("Uploading", sum(path.stat().st_size for path in files)) as report:
            for size in pool.map(put, files):
                report(done := done + size)
    finally:
        pool.shutdown(cancel_futures=True)
    put(manifest)
