"""`bitnet-jax report`"""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="RUN", help="a run folder, a folder of runs, or an ablation's")
    place = "default: report.html, in the run's folder for one run and in the working directory for several"
    parser.add_argument("--output", metavar="FILE", help=place)
    purpose = "also write each chart there as SVG and PDF, and each table as CSV and LaTeX"
    parser.add_argument("--figures", metavar="DIR", help=purpose)
    purpose = "default: step for one run, and tokens for several"
    parser.add_argument("--x-axis", choices=("step", "tokens", "flops"), help=purpose)


def run(arguments: Namespace) -> int:
    from bitnet_jax.reporting.report import write_report

    print(write_report(arguments.files, arguments.output, arguments.figures, arguments.x_axis))
    return 0
