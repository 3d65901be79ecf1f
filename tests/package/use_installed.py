"""Uses an installed Fulmen in an environment that holds nothing else but NumPy."""

import importlib.metadata
import sys
from pathlib import Path

import numpy as np

import fulmen

package = Path(fulmen.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert (package / "py.typed").exists()
installed = {distribution.name for distribution in importlib.metadata.distributions()}
assert installed - {"pip", "setuptools"} == {"fulmen", "numpy"}, installed

q, k, v = np.random.default_rng(0).standard_normal((3, 2, 50, 4, 16), dtype=np.float32)
out = fulmen.attention(q, k, v, mask=fulmen.masks.causal())

scores = np.einsum("bihd,bjhd->bhij", q, k, dtype=np.float64) / np.sqrt(q.shape[-1])
weights = np.tril(np.exp(scores))
expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v)
np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5)
