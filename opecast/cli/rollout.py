"""The `rollout` command."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.simulation_flags import add_simulation_flags, get_simulation_options
from opecast.utilities.terminal import print_table, print_text


def add_arguments(parser: ArgumentParser) -> None:
    add_simulation_flags(parser, out="FILE.csv")
    parser.add_argument("--episodes", type=int, default=10, metavar="N", help="episodes for each policy")
    parser.add_argument("--discount", type=float, default=1.0, metavar="G", help="discount of the return")


def run(args: Namespace) -> None:
    from opecast.workflows.rollout.api import rollout

    print_table(rollout(episodes=args.episodes, discount=args.discount, **get_simulation_options(args)))
    unit = "undiscounted returns" if args.discount == 1 else f"returns at discount {args.discount:g}"
    actions = "central" if args.deterministic else "sampled"
    print_text(f"Mean {unit} over {args.episodes:,} episodes, with {actions} actions. Wrote {args.out}.")
