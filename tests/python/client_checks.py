"""What the tests of other libraries' interfaces share."""

import torch


def assert_close(name, result, exact, dtype):
    # The kernels' accuracy is tested elsewhere; a wrong translation is off by the results' size.
    exact = exact.detach()
    allowed = 16 * torch.finfo(dtype).eps * max(1, exact.abs().max() if exact.numel() else 0)
    result = result.detach().cpu().double()
    torch.testing.assert_close(result, exact, rtol=0, atol=allowed, msg=f"{name}: {{}}".format)


def exact_gradients(out, leaves, dout):
    return torch.autograd.grad(out, leaves, dout.double(), materialize_grads=True)
