"""The right results of a problem and the least work that gives them, found a few queries at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnmask import reference
from attnmask.bench.trial import Work, relative_error

if TYPE_CHECKING:
    from attnmask.bench.problem import Problem

_SCORES_AT_ONCE = {"cuda": 2**25, "cpu": 2**22}


class Truth:
    """The fp32 reference for all rows of the last KV head, which has the largest offsets."""

    def __init__(self, problem: "Problem") -> None:
        self._problem, w = problem, problem.workload
        # A sink's gradient is one number a head, too few to judge rounding by unless all heads count.
        self._kv_heads = w.kv_heads if w.sinks else 1
        self._heads = self._kv_heads * w.group
        given = {name: x for name, x in problem.inputs._asdict().items() if x is not None}
        inputs = problem.inputs._replace(**{name: self._checked_heads(name, x).float() for name, x in given.items()})
        inputs, learned = problem.leaves(inputs) if w.train else (inputs, {})

        self.grad = torch.randn_like(problem.inputs.q)
        self._out = torch.zeros_like(inputs.q)
        self._live = torch.zeros(w.batch, 1, w.q_len, 1, dtype=torch.bool, device=problem.device)
        seen = torch.zeros(w.batch, w.kv_len, dtype=torch.bool, device=problem.device)
        pairs = 0
        for rows, keys, allowed in self._chunks():
            pairs += int(allowed.count_nonzero())
            self._live[:, :, rows] = allowed.any(3, keepdim=True)
            seen[:, keys] |= allowed.any(2)[:, 0]
            q, k, v = inputs.q[:, :, rows], inputs.k[:, :, keys], inputs.v[:, :, keys]
            bias = self._bias_for(inputs.bias, rows, keys)
            out, _ = reference.attention(
                q, k, v, allowed, bias=bias, softcap=w.softcap, sinks=inputs.sinks, dtype=torch.float32
            )
            self._out[:, :, rows] = out.detach()
            if learned:
                out.backward(self.grad[:, -self._heads :, rows].float())
        self.grad *= self._live  # peers leave anything in a padded query's output
        self._gradients = {name: x.grad for name, x in learned.items() if x.grad is not None}

        flops = 4 * pairs * w.heads * w.dim
        moved = (w.batch * w.q_len * w.heads + int(seen.sum()) * w.kv_heads) * w.dim * problem.dtype.itemsize
        self.work = [Work(flops, 2 * moved), Work(flops * 5 // 2, 4 * moved)]

    def _checked_heads(self, name: str, x: Tensor) -> Tensor:
        heads = slice(-(self._kv_heads if name in ("k", "v") else self._heads), None)
        return x[:, heads] if x.dim() == 4 else x[heads]

    def _chunks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Runs of queries, each with the range of keys that it sees and the allowed pairs between the two."""
        w, rules, device = self._problem.workload, self._problem.rules, self._problem.device
        step = max(1, _SCORES_AT_ONCE[device.type] // (w.batch * self._heads * w.kv_len))
        for first in range(0, w.q_len, step):
            count, offset = min(step, w.q_len - first), rules.get("kv_lengths", w.kv_len) - w.q_len + first
            allowed = reference.allowed(count, w.kv_len, device, q_offset=offset, **rules).expand(w.batch, -1, -1, -1)
            seen = allowed.any(2).any(0)[0].nonzero()
            if len(seen):
                keys = slice(int(seen[0]), int(seen[-1]) + 1)
                yield slice(first, first + count), keys, allowed[..., keys]

    def _bias_for(self, bias: Tensor | None, rows: slice, keys: slice) -> Tensor | None:
        relative = self._problem.relative
        if bias is None:
            return None
        if relative is not None:
            return replace(
                relative, table=bias, q_index=relative.q_index[rows], k_index=relative.k_index[keys]
            ).to_dense()
        return bias[:, :, rows if bias.shape[2] > 1 else slice(None), keys]

    def output_error(self, out: Tensor) -> float:
        out, p = self._checked_heads("q", out).where(self._live, 0), self._problem.workload.dropout_p
        if not p:
            return relative_error(out, self._out)
        # With independent values, dropout adds noise of a known size.
        return max(self._error(out, self._out), abs(relative_error(out, self._out) - (p / (1 - p)) ** 0.5))

    def gradient_error(self, gradients: dict[str, Tensor]) -> float:
        return max(self._error(self._checked_heads(name, gradients[name]), x) for name, x in self._gradients.items())

    def _error(self, got: Tensor, want: Tensor) -> float:
        if self._problem.workload.dropout_p:
            # Each contender drops other weights, but all are unbiased: the part along the truth is the truth.
            got = want * ((got.float() * want).sum() / want.square().sum())
        return relative_error(got, want)
