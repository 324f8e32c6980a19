"""The `rank` command."""

from dataclasses import fields

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import add_run_flags, get_run_options, print_result
from opecast.cli.log_flags import add_field_flags, add_target_flags, get_column_options
from opecast.data.bandit.columns import Columns
from opecast.workflows.rank.api import COLUMN_OPTIONS, rank

SETTINGS = ("discount", "horizon", "truth", "deployed", "estimates", "votes", "ranker", "scoring", "effort")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "trajectories",
        metavar="TRAJECTORIES",
        help="an HDF5 or .npz file, or a D4RL or Minari id, or with --episode a table",
    )
    add("policies", nargs="*", metavar="POLICY", help="policy files, or directories of them")
    add("--discount", type=float, metavar="G", help="discount of the return; 1 unless given")
    add(
        "--horizon", type=int, metavar="T", help="steps in the return; the log's time limit unless discounted"
    )
    add("--truth", metavar="CSV", help="true returns (policy,return) that only score the ranking")
    add("--deployed", metavar="CSV", help="true returns (policy,return) of some policies, to learn from")
    add("--estimates", metavar="CSV", help="your own workers' estimates (worker,policy,estimate)")
    add("--votes", metavar="CSV", help="your own workers' pairwise votes (worker,policy_a,policy_b,label)")
    add(
        "--ranker",
        metavar="DIR",
        help="use the ranker of an earlier `rank` or `train.py` run, with no training",
    )
    add(
        "--scoring",
        choices=("mean", "aggregate"),
        default="mean",
        help="mean win probability, or Luce ranking",
    )
    add("--effort", type=float, default=1.0, metavar="X", help="scales all training and rollouts")
    table = parser.add_argument_group("a table with a row for each step")
    add_field_flags(table, [field for field in fields(Columns) if field.name in ("episode", *COLUMN_OPTIONS)])
    add_target_flags(parser)
    add_run_flags(parser)


def run(args: Namespace) -> None:
    columns = get_column_options(args, ("episode", *COLUMN_OPTIONS))
    settings = {name: args[name] for name in SETTINGS} | {
        name: value for name, value in columns.items() if value
    }
    print_result(rank(args.trajectories, args.policies or None, **settings, **get_run_options(args)), args)
