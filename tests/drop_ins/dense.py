"""What the drop-ins are held to: one sequence at a time, in dense fp64."""

import torch

from attnmask import reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def one_sequence(q, k, v, left=-1, right=-1, top_left=False, slopes=None, **options):
    """`[L, H, D]` in; `[Lq, H, D]` and `[H, Lq]` out. A bound of -1 is none."""
    position = torch.arange(len(q), device=DEVICE)[:, None] + (0 if top_left else len(k) - len(q))
    ahead = torch.arange(len(k), device=DEVICE) - position
    allowed = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    if slopes is not None:
        options["bias"] = -slopes.double()[:, None, None] * ahead.abs()
    out, lse = reference.attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), allowed, **options)
    return out[0].transpose(0, 1), lse[0]


def assert_same(found, wanted, leaves=()):
    """The values, and the gradients of a random loss."""
    torch.testing.assert_close(found, wanted.to(found.dtype))
    if leaves:
        weights = torch.randn_like(found)
        options = {"allow_unused": True, "materialize_grads": True}
        gradients = (torch.autograd.grad((out * weights).sum(), leaves, **options) for out in (found, wanted))
        torch.testing.assert_close(*gradients)


def compiled_once(function):
    """`function` as one graph for all sizes, with the list that holds its graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend), graphs
