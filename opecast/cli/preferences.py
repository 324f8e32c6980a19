"""`opecast preferences`."""

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import add_run_flags, get_run_options, print_result


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sets", nargs="+", metavar="PAIRS", help="files of labelled pairs, one for each set")
    parser.add_argument(
        "--target", required=True, metavar="PAIRS", help="pairs of your own model's responses"
    )
    parser.add_argument(
        "--embedding-model",
        dest="embedding_model",
        metavar="NAME",
        help="Hugging Face name or directory; all-MiniLM-L6-v2 unless given",
    )
    parser.add_argument("--cache", metavar="DIR", help="directory of cached embeddings")
    parser.add_argument(
        "--head", choices=("network", "trees"), default="network", help="kind of reward model"
    )
    parser.add_argument("--members", type=int, default=50, help="heads for each set, a multiple of 5")
    add_run_flags(parser)


def run(args: Namespace) -> None:
    from opecast.workflows.preferences.api import preferences

    settings = {
        name: args[name] for name in ("embedding_model", "cache", "head", "members") if args[name] is not None
    }
    print_result(preferences(args.sets, args.target, **settings, **get_run_options(args)), args)
