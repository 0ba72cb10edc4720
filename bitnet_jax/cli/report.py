"""`bitnet-jax report`"""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    place = "default: report.html, in the run's folder for one run and in the working directory for several"
    parser.add_argument("--output", metavar="FILE", help=place)


def run(arguments: Namespace) -> int:
    from bitnet_jax.reporting.report import write_report

    print(write_report(arguments.files, arguments.output))
    return 0
