"""`opecast assess`."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import print_result
from opecast.cli.log_flags import LOG_HELP, add_log_flags, get_log_options

RECOMMENDER_FLAGS = {
    "logger": ("COL|none", "the policy that logged each row, where there are several"),
    "logger_probs": ("PREFIX", "columns PREFIX<logger> of each logger's probability of the logged action"),
    "available": ("COL|'PREFIX*'", "each row's available actions: a list, or a 0/1 column for each action"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("log", nargs="+", metavar="LOG", help=LOG_HELP)
    parser.add_argument(
        "--pool", metavar="CONTEXTS", help="contexts to rank by how much collecting them would help"
    )
    # A dsjson log names its own action and reward.
    add_log_flags(parser, required=())
    group = parser.add_argument_group("recommender logs")
    for name, (metavar, description) in RECOMMENDER_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=description)


def run(args: Namespace) -> None:
    from opecast.workflows.assess.api import assess

    options = {name: args[name] for name in RECOMMENDER_FLAGS if args[name] is not None}
    print_result(assess(args.log, pool=args.pool, **options, **get_log_options(args)), args)
