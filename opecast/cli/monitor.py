"""`opecast monitor`."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import print_result
from opecast.cli.log_flags import LOG_HELP, add_log_flags, get_log_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("log", nargs="+", metavar="LOG", help=LOG_HELP)
    parser.add_argument("--at", required=True, metavar="DATE,DATE", help="the last day of each snapshot")
    parser.add_argument(
        "--subgroup",
        action="append",
        metavar="RULE",
        help="a subgroup to follow, as in 'age > 60 and region = North'",
    )
    add_log_flags(parser, required=["action", "reward", "time"])


def run(args: Namespace) -> None:
    from opecast.workflows.monitor.api import monitor

    at = args.at if isinstance(args.at, list) else str(args.at)
    print_result(monitor(args.log, at=at, subgroups=args.subgroup or (), **get_log_options(args)), args)
