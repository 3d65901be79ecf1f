"""Takes JAX's results to the fp64 reference, which is written in PyTorch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fulmen
from harness import assert_accurate, options_of, randn
from reference import Terms


def to_jax(x):
    dtype = jnp.dtype(str(x.dtype).removeprefix("torch."))
    return jax.device_put((x.float() if x.is_floating_point() else x).numpy().astype(dtype))


def to_torch(x):
    return torch.from_numpy(np.array(x).astype(np.float32)).to(getattr(torch, x.dtype.name))


def passes(q, k, v, dout, dlse, leaves, terms=None, attention=fulmen.attention, **options):
    """Return out, lse and the gradients by name. `leaves` replace the tensors of `terms`."""

    def attend(x):
        more = options_of(replace(terms or Terms(), **{n: x[n] for n in leaves}))
        return attention(x["q"], x["k"], x["v"], return_lse=True, **options, **more)

    (out, lse), pull_back = jax.vjp(attend, {"q": q, "k": k, "v": v, **leaves})
    (gradients,) = pull_back((dout, dlse))
    return {"out": out, "lse": lse} | {f"d{name}": x for name, x in gradients.items()}


def check(run, q, k, v, dout, *, terms=None, **kind):
    """`run` takes the first six arguments of `passes`, and returns what that does."""
    dlse = randn(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32, seed=9)
    leaves = {name: to_jax(x) for name, x in (terms or Terms()).trainable().items()}
    results = run(*map(to_jax, (q, k, v, dout, dlse)), leaves)
    assert_accurate(jax.tree.map(to_torch, results), q, k, v, dout, dlse, terms=terms, **kind)
    return results
