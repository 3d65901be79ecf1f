"""Checks that an installed Fulmen and PyTorch load one OpenMP library, in either order."""

import subprocess
import sys

PROGRAM = """
import {}
q = torch.randn(1, 512, 4, 64)
fulmen.attention(q, q, q)
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}})
"""

for order in "fulmen, torch", "torch, fulmen":
    command = [sys.executable, "-I", "-c", PROGRAM.format(order)]
    libraries = subprocess.check_output(command, text=True).split()
    assert len(libraries) == 1, f"import {order} loads {libraries}"
    print(f"import {order}: {libraries[0]}")
