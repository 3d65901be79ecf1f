"""Checks a result against fp64 on a sample of heads, so that no wrong kernel gets a figure."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from fulmen._bench.case import Case

# The relative error allowed in any block of rows. It is several times what rounding gives and far
# less than a lost or repeated tile does. The tests, not this check, measure accuracy.
TOLERANCE = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 2.5e-2, "e4m3": 1.5e-1}
BLOCK_ROWS = 64
SCORES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 26}

Pattern = Callable[[int, int], torch.Tensor]
"""From a batch entry and a head to (queries, keys): 1 where dropout keeps a weight, and else 0."""


class WrongResultError(Exception):
    pass


class Reference:
    """Plain attention and its gradients, for three (batch entry, KV head) pairs.

    Without the `pattern` that dropout drew, only the mean of a result can be checked.
    """

    def __init__(self, case: Case, with_gradients: bool, pattern: Pattern | None = None) -> None:
        self._case = case
        self._pattern = pattern
        self._with_gradients = with_gradients
        kv_heads = case.workload.heads[1]
        last = case.workload.batch * kv_heads - 1
        pairs = [divmod(index, kv_heads) for index in sorted({0, last * 3 // 5, last})]
        self._expected = {pair: self._attend(*pair) for pair in pairs}
        self._dbias = None
        if with_gradients and case.bias is not None:
            rows = range(case.workload.batch)
            self._dbias = sum(self._attend(batch, kv_heads - 1)["dbias"] for batch in rows)

    def check_output(self, out: torch.Tensor) -> float:
        """Returns the largest relative error of a block of rows, or raises WrongResultError."""
        return self._check("out", out.detach().where(self._case.sees_a_key, 0))

    def check_gradients(self, gradients: Sequence[torch.Tensor]) -> float:
        """The same for dq, dk and dv, and for the bias's gradient in the last heads."""
        errors = list(map(self._check, ("dq", "dk", "dv"), gradients))
        if isinstance(self._dbias, torch.Tensor):
            _check_finite("dbias", gradients[3])
            last = gradients[3][0, -len(self._dbias) :].double()
            errors.append(self._compare("dbias", last, self._dbias, "the last KV head"))
        return max(errors)

    def _sample(self, tensor: torch.Tensor, batch: int, kv_head: int) -> torch.Tensor:
        """The heads that belong to this KV head, as fp64 (heads, tokens, dim)."""
        heads = tensor.shape[2] // self._case.workload.heads[1]
        return tensor.detach()[batch].narrow(1, kv_head * heads, heads).transpose(0, 1).double()

    def _attend(self, batch: int, kv_head: int) -> dict[str, torch.Tensor]:
        case = self._case
        q, k, v = (self._sample(x, batch, kv_head) for x in (case.q, case.k, case.v))
        heads, queries, dim = q.shape
        out = q.new_zeros(heads, queries, v.shape[2])
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        dout = self._sample(case.dout, batch, kv_head) if self._with_gradients else None
        has_dbias = dout is not None and case.bias is not None
        dbias = q.new_zeros(heads, queries, k.shape[1] if has_dbias else 0)
        kept = None
        if self._pattern is not None:
            kept = torch.stack([self._pattern(batch, kv_head * heads + h) for h in range(heads)])

        step = max(1, SCORES_AT_ONCE[case.device.type] // (heads * k.shape[1]))
        for first in range(0, queries, step):
            rows = slice(first, first + step)
            begin, end = case.begin[batch, rows, None], case.end[batch, rows, None]
            keys = slice(int(begin.min()), max(int(begin.min()), int(end.max())))
            index = torch.arange(keys.start, keys.stop, device=case.device)
            hidden = (index < begin) | (index >= end)

            s = q[:, rows] @ k[0, keys].T * dim**-0.5
            if case.bias is not None:
                s += case.bias.detach()[0].narrow(0, kv_head * heads, heads)[:, rows, keys]
            p = s.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0)
            factor = 1 if kept is None else kept[:, rows, keys] / (1 - case.workload.dropout)
            out[:, rows] = (p * factor) @ v[0, keys]
            if dout is not None:
                delta = (dout[:, rows] * out[:, rows]).sum(-1, keepdim=True)
                ds = p * (dout[:, rows] @ v[0, keys].T * factor - delta)
                if has_dbias:
                    dbias[:, rows, keys] = ds
                ds *= dim**-0.5
                dq[:, rows] = ds @ k[0, keys]
                dk[0, keys] += (ds.mT @ q[:, rows]).sum(0)
                dv[0, keys] += ((p * factor).mT @ dout[:, rows]).sum(0)
        return {"out": out, "dq": dq, "dk": dk, "dv": dv, "dbias": dbias}

    def _check(self, name: str, result: torch.Tensor) -> float:
        _check_finite(name, result)
        errors = []
        for (batch, kv_head), expected in self._expected.items():
            sample = self._sample(result, batch, kv_head)
            where = f"batch entry {batch}, KV head {kv_head}"
            errors.append(self._compare(name, sample, expected[name], where))
        return max(errors)

    def _compare(
        self, name: str, actual: torch.Tensor, expected: torch.Tensor, where: str
    ) -> float:
        workload = self._case.workload
        by_mean = workload.dropout and self._pattern is None
        error = (_bias_of if by_mean else _block_error_of)(actual, expected)
        tolerance = 0.1 if by_mean else TOLERANCE[workload.dtype]
        if not error <= tolerance:
            raise WrongResultError(
                f"{name} is off by {error:.1e} (limit {tolerance:.1e}) in {where}"
            )
        return error


def _check_finite(name: str, result: torch.Tensor) -> None:
    if not bool(result.isfinite().all()):
        raise WrongResultError(f"{name} holds NaN or infinity")


def _block_error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    def block_norms(x: torch.Tensor) -> torch.Tensor:
        rows = F.pad(x.square().sum(-1), (0, -x.shape[1] % BLOCK_ROWS))
        return rows.reshape(len(x), -1, BLOCK_ROWS).sum(-1).sqrt()

    size = block_norms(expected)
    return float((block_norms(actual - expected) / size.maximum(0.1 * size.mean())).max())


def _bias_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    # A few large rows, such as the first under a causal mask, would make the mean noisy.
    sizes = expected.square().sum(-1)
    weights = 1 / sizes.maximum(sizes.mean())
    return abs(float(((actual * expected).sum(-1) * weights).sum() / (sizes * weights).sum()) - 1)
