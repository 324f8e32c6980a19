"""`opecast compare`."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import print_result
from opecast.cli.log_flags import add_log_flags, get_log_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", metavar="LOG", help="two or more tables with the same columns")
    parser.add_argument(
        "--pool", metavar="CONTEXTS", help="contexts to compare on; else a sample of every log's"
    )
    add_log_flags(parser)


def run(args: Namespace) -> None:
    from opecast.workflows.compare.api import compare

    print_result(compare(args.logs, pool=args.pool, **get_log_options(args)), args)
