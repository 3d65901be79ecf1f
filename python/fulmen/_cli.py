"""The `fulmen` command."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

from fulmen import _core, _kernel_cache
from fulmen._bench import command as bench
from fulmen._bench import ranks_command
from fulmen._precompile import command as precompile
from fulmen.compat import _paddle_command


def _info(_: argparse.Namespace) -> int:
    print(_core.system_report().rstrip())
    print(f"python: {platform.python_version()}")
    for package in ("numpy", "torch", "transformers"):
        try:
            print(f"{package}: {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            print(f"{package}: not installed")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, or the process's, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="fulmen", description="Exact fused attention.")
    parser.add_argument("--version", action="version", version=f"fulmen {_core.version()}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser("info", help="show what Fulmen finds on this machine").set_defaults(
        run=_info
    )
    bench.add_arguments(commands.add_parser("bench", help="time Fulmen beside its peers"))
    ranks_command.add_arguments(commands.add_parser("bench-ranks", help="project several GPUs"))
    precompile.add_arguments(commands.add_parser("precompile", help="compile a model's kernels"))
    _kernel_cache.add_arguments(commands.add_parser("cache", help="list or clear compiled kernels"))
    _paddle_command.add_arguments(commands.add_parser("paddle", help="put Fulmen under Paddle"))

    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more at exit, so it needs a sink.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("fulmen: interrupted", file=sys.stderr)
        return 130
    return status
