import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attnmask import merge


class CountElements(TorchDispatchMode):
    written = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        self.written += 0 if op.is_view else sum(x.numel() for x in tree_leaves(results))
        return results


def backward_work(parts, stacked):
    outs, lses = torch.randn(parts, 3, 4, requires_grad=True), torch.randn(parts, 3, requires_grad=True)
    out, lse = merge(outs, lses) if stacked else merge(outs.unbind(), lses.unbind())
    wanted = (lses.softmax(0)[..., None] * outs).sum() + lses.logsumexp(0).sum()
    with CountElements() as count:
        found = torch.autograd.grad(out.sum() + lse.sum(), (outs, lses))
    torch.testing.assert_close(found, torch.autograd.grad(wanted, (outs, lses)))
    return count.written


@pytest.mark.parametrize("stacked", [False, True])
def test_the_backward_pass_is_linear_in_the_number_of_parts(stacked):
    assert backward_work(100, stacked) <= 10 * backward_work(10, stacked)
