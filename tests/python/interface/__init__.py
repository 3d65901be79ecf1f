"""The public interfaces, and the records that later releases are held to."""

from pathlib import Path

from interface import c, python

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
INTERFACES = {"c": (c, ROOT / "include"), "python": (python, ROOT / "python" / "fulmen")}


def recorded(name):
    lines = (HERE / f"{name}.txt").read_text().splitlines()
    return dict(line.partition(" = ")[::2] for line in lines if not line.startswith("#"))


def record(name, found):
    lines = (f"{key} = {text}" if text else key for key, text in found.items())
    (HERE / f"{name}.txt").write_text("\n".join(["# Written by scripts/record-api.", *lines, ""]))
