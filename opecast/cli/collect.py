"""The `collect` command."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.simulation_flags import add_simulation_flags, get_simulation_options
from opecast.utilities.terminal import print_text


def add_arguments(parser: ArgumentParser) -> None:
    add_simulation_flags(parser, out="FILE.hdf5")
    parser.add_argument("--steps", type=int, required=True, metavar="N", help="steps in all, shared equally")


def run(args: Namespace) -> None:
    from opecast.workflows.collect.api import collect

    log = collect(steps=args.steps, **get_simulation_options(args))
    episodes = (log["terminals"] | log["timeouts"]).sum()
    print_text(
        f"Wrote {args.steps:,} simulated steps in {episodes:,} episodes to {args.out}. "
        f"Mean reward per step: {log['rewards'].mean():.4g}."
    )
