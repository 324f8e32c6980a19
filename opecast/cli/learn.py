"""`opecast learn`."""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import print_result
from opecast.cli.log_flags import LOG_HELP, add_log_flags, get_log_options
from opecast.utilities.terminal import print_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("log", nargs="+", metavar="LOG", help=LOG_HELP)
    group = parser.add_argument_group("the policy to learn")
    group.add_argument("--depth", type=int, metavar="D", help="a readable tree with at most D levels")
    group.add_argument(
        "--budget", type=float, metavar="FRACTION", help="treat at most this fraction of the rows"
    )
    group.add_argument(
        "--control", metavar="ACTION", help="the action that a budget does not count; else inferred"
    )
    add_log_flags(parser)


def run(args: Namespace) -> None:
    from opecast.report.learn_result import POLICY_FILE
    from opecast.workflows.learn.api import learn

    options = {name: args[name] for name in ("depth", "budget", "control")}
    print_result(learn(args.log, **options, **get_log_options(args)), args)
    print_text(f"Policy: {Path(args.out, POLICY_FILE)}")
