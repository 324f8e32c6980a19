"""The `demo` command."""

import tempfile

from jsonargparse import ArgumentParser, Namespace

from opecast.cli.flags import add_run_flags, get_run_options
from opecast.utilities.terminal import print_text


def add_arguments(parser: ArgumentParser) -> None:
    add_run_flags(parser, out_required=False)


def run(args: Namespace) -> None:
    from opecast.workflows.demo.api import demo

    # The reports are part of the demo, so they are written even without --out.
    args.out = args.out or tempfile.mkdtemp(prefix="opecast-demo-")
    demo(**get_run_options(args)).show()
    print_text(f"Reports: {args.out}/assess/report.html and {args.out}/rank/report.html")
