"""`opecast transplant`."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import add_run_flags, get_run_options, print_result


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("liver", metavar="LIVER", help="the OPTN liver file: LIVER_DATA.DAT, or a table")
    parser.add_argument("--simulate", action="store_true", help="first write a simulated file at that path")
    parser.add_argument(
        "--horizon", type=float, default=5.0, metavar="YEARS", help="survival is counted up to this"
    )
    parser.add_argument(
        "--deaths-only", action="store_true", help="drop the survivors, as the paper's authors do"
    )
    parser.add_argument("--members", type=int, default=50, help="networks, a multiple of 5")
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from opecast.workflows.transplant.api import transplant

    settings = {name: args[name] for name in ("simulate", "horizon", "deaths_only", "members")}
    print_result(transplant(args.liver, **settings, **get_run_options(args)), args)
