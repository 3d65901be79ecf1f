"""The compiled kernels on disk, and `fulmen cache`. src/gpu/cache.cpp names the files."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from fulmen import _core

_ENTRY = re.compile(r"([\w-]+)-[0-9a-f]{64}\.cubin", re.ASCII)
_PARTIAL = re.compile(_ENTRY.pattern + r"\.[0-9a-f]+-[0-9a-f]+\.fulmen-partial", re.ASCII)


def folder() -> Path | None:
    path = os.fsdecode(_core.kernel_cache_folder())
    return Path(path) if path else None


def entries(pattern: re.Pattern[str] = _ENTRY) -> list[Path]:
    root = folder()
    if root is None or not root.exists():
        return []
    named = [path for path in root.iterdir() if pattern.fullmatch(path.name)]
    return sorted(path for path in named if path.is_file() and not path.is_symlink())


def summary(paths: Sequence[Path]) -> str:
    size = sum(path.stat().st_size for path in paths) / 2**20
    return f"{len(paths)} kernel{'' if len(paths) == 1 else 's'} ({size:.1f} MiB)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Lists the compiled kernels, or removes them. Other files are left alone."
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    if folder() is None:
        print("There is no kernel cache, as there is no home folder; set FULMEN_CACHE_DIR.")
        return 0
    try:
        lines = _clear() if options.action == "clear" else _list()
    except OSError as error:
        print(f"fulmen cache: {error}", file=sys.stderr)
        return 1
    print("\n".join(lines))
    return 0


def _list() -> list[str]:
    found = entries()
    lines = [f"{x.stat().st_size / 2**10:8.0f} KiB  {x.name.rpartition('-')[0]}" for x in found]
    return [*lines, f"{summary(found)} in {folder()}"]


def _clear() -> list[str]:
    found = entries()
    removed = summary(found)
    for path in found + entries(_PARTIAL):
        path.unlink(missing_ok=True)
    return [f"Removed {removed} from {folder()}"]
