"""What the tests of other libraries' interfaces share."""

import torch

from fulmen import _core


def record_calls(monkeypatch):
    """Return a list that gets the fields of each pass."""
    calls, run = [], _core.run
    monkeypatch.setattr(_core, "run", lambda call, *rest: (calls.append(call), run(call, *rest)))
    return calls


def memory_of(tensors):
    return {x.untyped_storage().data_ptr() for x in tensors}


def assert_close(name, result, exact, dtype):
    # The kernels' accuracy is tested elsewhere; a wrong translation is off by the results' size.
    exact = exact.detach()
    allowed = 16 * torch.finfo(dtype).eps * max(1, exact.abs().max() if exact.numel() else 0)
    result = result.detach().cpu().double()
    torch.testing.assert_close(result, exact, rtol=0, atol=allowed, msg=f"{name}: {{}}".format)


def exact_gradients(out, leaves, dout):
    return torch.autograd.grad(out, leaves, dout.double(), materialize_grads=True)
