"""A tiny soak run on the CPU, and that it notices each kind of fault."""

import itertools
import os
from pathlib import Path

import pytest
import torch

import fulmen
import soak


@pytest.fixture
def run(capsys):
    def run(*more):
        status = soak.main(["--device=cpu", "--calls=400", "--cases=32", "--longest=48", *more])
        return status, capsys.readouterr().out

    return run


def test_a_tiny_run_passes(run):
    status, printed = run()

    assert status == 0, printed
    assert int(printed.splitlines()[1].split()[0]) >= 400


def test_a_leak_a_late_kernel_and_one_changed_bit_are_each_reported(run, monkeypatch):
    attention_backward, counter, leaked = fulmen.attention_backward, itertools.count(), []

    def faulty(*arguments, **options):
        gradients = attention_backward(*arguments, **options)
        leaked.append(b"x" * 2**20)
        if next(counter) == 60:
            gradients[0].view(torch.int16)[0, 0, 0, 0] ^= 1
            Path(os.environ["FULMEN_CACHE_DIR"], "late-kernel-0.cubin").touch()
        return gradients

    monkeypatch.setattr(fulmen, "attention_backward", faulty)
    status, printed = run()

    assert status == 1
    assert "FAILED: host memory grew" in printed
    assert "FAILED: compiled after the warm-up: late-kernel" in printed
    assert "FAILED: the bits of 1 rounds changed" in printed


def test_a_run_that_is_cut_short_fails(run):
    status, printed = run("--seconds=0")

    assert status == 1
    assert "FAILED: out of time" in printed
