"""`bitnet-jax cache`"""

import json
import re
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from datetime import datetime
from typing import Any

from bitnet_jax.cli.arguments import add_json
from bitnet_jax.errors import InputError
from bitnet_jax.reporting.markup import one_line
from bitnet_jax.system.cache_entries import Entry, list_entries, prune, total_bytes
from bitnet_jax.system.console import format_bytes
from bitnet_jax.system.files import cache_folder

_SECONDS = {"h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {letter + ending: 1024**power for power, letter in enumerate("kmgt", 1) for ending in ("", "b", "ib")}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("verb", nargs="?", choices=("list", "prune"), default="list", help="default: list")
    parser.add_argument("--dir", help="another cache, such as a run's data.cache_dir or one of streaming.folders")
    parser.add_argument("--older-than", metavar="AGE", help="prune what hasn't been used for 12h, 30d or 8w")
    parser.add_argument("--max-size", metavar="SIZE", help="prune the least recently used, down to 500M or 20G")
    parser.add_argument("--all", action="store_true", help="prune all that isn't in use")
    parser.add_argument("--dry-run", action="store_true", help="show what would be pruned")
    add_json(parser)


def run(arguments: Namespace) -> int:
    max_age = _quantity("--older-than", arguments.older_than, _SECONDS, "12h, 30d or 8w")
    max_bytes = _quantity("--max-size", arguments.max_size, _BYTES, "500M or 20G")
    has_limit = max_age is not None or max_bytes is not None
    if arguments.verb == "list" and (has_limit or arguments.all or arguments.dry_run):
        raise InputError("Those options are for pruning. Run: bitnet-jax cache prune ...")
    if arguments.verb == "prune" and has_limit == arguments.all:
        raise InputError("Say what to prune: either --all, or --older-than AGE, --max-size SIZE or both.")
    root = cache_folder(arguments.dir)
    if arguments.dir is not None and not (arguments.dir and root.is_dir()):
        raise InputError(
            f"--dir {arguments.dir} is not a local folder. Name one, or leave it out for {cache_folder()}."
        )
    entries = list_entries(root)
    if arguments.verb == "prune":
        entries = prune(entries, max_age, 0 if arguments.all else max_bytes, arguments.dry_run)
    removed = sum(entry.bytes for entry in entries if entry.state == "removed")
    totals = {"bytes": total_bytes(entries), "removed_bytes": removed, "dry_run": arguments.dry_run}
    if arguments.json:
        print(json.dumps({"folder": str(root), **totals, "entries": [_as_json(entry) for entry in entries]}))
    else:
        for entry in entries:
            state = "would go" if arguments.dry_run and entry.state == "removed" else entry.state
            size = "" if state == "not ours" else format_bytes(entry.bytes)
            what = f"{entry.path.relative_to(root)}  {entry.purpose}".rstrip()
            print(one_line(f"{size:>11}  {_last_use(entry):%Y-%m-%d %H:%M}  {state:<8}  {what}"))
        if arguments.verb == "prune":
            print(f"{'Would remove' if arguments.dry_run else 'Removed'} {format_bytes(removed)}, leaving", end=" ")
        print(f"{format_bytes(total_bytes(entries))} in {root}.")
    if max_bytes is not None and total_bytes(entries) > max_bytes:
        print("Warning: that is above --max-size, as the rest is in use or can't be locked.", file=sys.stderr)
    return 0


def _quantity(flag: str, text: str | None, units: dict[str, int], examples: str) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text.lower())
    if match is None or match[2] not in units:
        raise InputError(f"{flag} is {text!r}, but takes a number and its unit, such as {examples}.")
    return float(match[1]) * units[match[2]]


def _last_use(entry: Entry) -> datetime:
    return datetime.fromtimestamp(entry.last_used).astimezone()


def _as_json(entry: Entry) -> dict[str, Any]:
    return asdict(entry) | {"path": str(entry.path), "last_used": _last_use(entry).isoformat(timespec="seconds")}
