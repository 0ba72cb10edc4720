"""`bitnet-jax prepare`"""

import itertools
from argparse import ArgumentParser, Namespace
from typing import Any

from bitnet_jax.cli.arguments import add_config, add_json, print_report
from bitnet_jax.config import load_config
from bitnet_jax.config.loading import as_begun
from bitnet_jax.errors import InputError, showable


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_json(parser)
    purpose = "also print the first N training rows and validation rows as the model sees them, scored tokens marked"
    parser.add_argument("--show", type=int, metavar="N", help=purpose)


def run(arguments: Namespace) -> int:
    from bitnet_jax.data.preparation import prepare_for
    from bitnet_jax.data.sources import check_sources
    from bitnet_jax.runs.folder import RunFolder
    from bitnet_jax.system.storage import Location

    if arguments.show is not None and arguments.show < 1:
        raise InputError(f"--show takes a number of rows, 1 or more, not {arguments.show}.")
    config, start, tokenizer, conventions = load_config(arguments.config, arguments.overrides), None, None, None
    check_sources(config.data)
    # Only a local run is looked at, so that preparing needs no access to a run's bucket.
    if "://" not in config.run.dir and (folder := RunFolder(Location.of(config.run.dir))).has_progress():
        config = as_begun(config, folder.read_config())
    form = "text"
    if config.model.init_from or config.run.branch_from or config.train.objective != "next_token":  # These load JAX.
        from bitnet_jax.training.objectives import objective_of
        from bitnet_jax.training.startup.warm_start import resolve

        start = resolve(config)
        config, tokenizer, conventions = start.config, start.tokenizer, start.text_conventions
        form = objective_of(config).data
    corpus = prepare_for(config, form, tokenizer, conventions)
    if corpus.needed_context > config.model.context:
        from bitnet_jax.training.startup.context import fit_context
        from bitnet_jax.training.startup.warm_start import resolve

        # The run may be for another machine, so this one's memory sets no limit.
        config, corpus = fit_context(start or resolve(config), corpus, None, None)
    corpus.report_long_records(config.model.context)
    report = corpus.summary() | corpus.packing_summary(config.model.context)
    shown = {}
    if arguments.show:
        from bitnet_jax.data.showing import first_rows

        shown = first_rows(corpus, config, arguments.show)
    print_report(report | shown if arguments.json else report, arguments.json)
    if shown and not arguments.json:
        _print_rows(shown, config.model.context)
    return 0


def _print_rows(shown: dict[str, list[dict[str, Any]]], context: int) -> None:
    print("\nScored tokens stand in [[ ]]. The model sees nothing across a line of dots.")
    for name, rows in shown.items():
        for number, row in enumerate(rows, 1):
            counts = f"{len(row['ids'])} of {context + 1} tokens, {sum(row['scored'])} scored"
            print(f"\n=== {name.removesuffix('_rows')} row {number}: {counts} ===")
            records = (
                "".join(f"[[{part['text']}]]" if part["scored"] else part["text"] for part in parts)
                for _, parts in itertools.groupby(row["parts"], lambda part: part["sees_from"])
            )
            print(showable("\n. . .\n".join(records)))
