"""The `samestep` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import samestep

_COMMANDS = ("demo", "verify", "inspect", "diff", "replay", "export")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="samestep", description="Try samestep, test a script, or look into a run.")
    parser.add_argument("--version", action="version", version=f"samestep {samestep.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"samestep.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
