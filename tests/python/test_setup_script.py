"""When scripts/setup installs. A stand-in for pip records what it is asked."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    sources = "cmake", "include", "kernels", "shims", "src", "python"
    for folder in ("scripts", *sources, ".venv/bin"):
        (root / folder).mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / "scripts/setup", root / "scripts")
    (root / "CMakeLists.txt").touch()
    (root / "fulmen.py").touch()
    (root / "pyproject.toml").write_text("[project.optional-dependencies]\na = []\nb = []\n")
    python = root / ".venv/bin/python"
    python.write_text(f"""#!/bin/sh
case "$*" in
  "-m pip install"*) echo "$5" >>installs; test ! -e broken ;;
  "-m pip"*) ;;
  *) exec {shlex.quote(sys.executable)} "$@" ;;
esac
""")
    python.chmod(0o755)
    return root


def run_setup(root, *extras):
    return subprocess.run([root / "scripts/setup", *extras], capture_output=True, text=True)


def installs(root):
    return (root / "installs").read_text().split()


def test_installs_only_for_a_new_extra_or_a_changed_source(checkout):
    for extras in (["a"], ["a"], [], ["a", "b"], ["b"]):
        assert run_setup(checkout, *extras).returncode == 0
    (checkout / "kernels/new.h").write_text("//")
    run_setup(checkout, "b")

    assert installs(checkout) == [".[a]", ".[a,b]", ".[b]"]


def test_a_failed_install_is_tried_again(checkout):
    (checkout / "broken").touch()
    assert run_setup(checkout).returncode != 0
    (checkout / "broken").unlink()

    assert run_setup(checkout).returncode == 0
    assert installs(checkout) == [".", "."]


def test_an_unknown_extra_is_refused(checkout):
    done = run_setup(checkout, "c")

    assert done.returncode == 1
    assert "no extra 'c'. There are: a b" in done.stderr
