"""How far a result may be from the truth. Each function gives the error as a share of what it allows.

The promise, twice plain PyTorch's largest error plus four ulps, comes to over 3% in bf16. So a 16-bit result is also
held, in the 2-norm, to what rounding each of its terms once would cost.
"""

import torch

from attnmask import reference

# In ulps of the terms' norm. Rounding the weights, the scores' gradients and the result comes to about 0.35.
_ROUNDINGS = 0.6


def share_of_promise(found, plain, truth, terms, dtype):
    """A sum that cancels is held to the ulps of its terms, in `dtype`, which an fp32 parameter's gradient exceeds."""
    if found.abs().nan_to_num(0, 0, 0).lt(torch.finfo(dtype).max).all():
        found = found.to(dtype)
    least_scale = min(terms.max().item(), 1.0) if terms.numel() else 0.0
    return reference.share_of_tolerance(found, plain, truth, least_scale)


def share_of_rounding(found, in_fp32, truth, terms, dtype):
    """`in_fp32` is plain PyTorch's result in fp32, whose error grows with the scores as any backend's does."""
    finite = truth.isfinite()
    found, in_fp32, truth, terms = (x.detach().double()[finite] for x in (found, in_fp32, truth, terms))
    if not (error := (found - truth).norm().item()):
        return 0.0
    chance = 1 + 3 / len(truth) ** 0.5  # few errors do not average out
    rounding = _ROUNDINGS * chance * torch.finfo(dtype).eps * terms.maximum(truth.abs()).norm()
    return error / (2 * (in_fp32 - truth).norm() + rounding).item()


def sizes_of_terms(inputs, upstream, weights, dropout, scale, dense_of_table):
    """For each element of each result, the root of the sum of the squares of the terms that it adds up.

    `weights` are the softmax's, before dropout. A term below its dtype's normal range is rounded as if at its edge.
    """
    least = torch.finfo(inputs["q"].dtype).tiny ** 2
    group = inputs["q"].shape[1] // max(inputs["k"].shape[1], 1)
    squares = {name: x.detach().double().square().requires_grad_() for name, x in inputs.items()}
    k, v = (squares[name].repeat_interleave(group, 1) for name in "kv")
    grad_out, grad_lse = (upstream[name].to(v).square() for name in ("out", "lse"))
    weights, dropout = weights.double(), 1 if dropout is None else dropout.to(v).square()

    # With every factor squared, the same products add up squared terms.
    out = (weights.square().clamp_min(least) * (weights > 0) * dropout) @ v
    with torch.no_grad():
        by_pair = grad_out @ v.mT * dropout
        by_query = (weights.square() * by_pair).sum(3, keepdim=True) + grad_lse[..., None]
        grad_scores = (weights.square() * (by_pair + by_query)).clamp_min(least) * (weights > 0)
    scores = squares["q"] @ k.mT * scale**2 + squares.get("bias", 0)
    if "table" in squares:
        scores = scores + dense_of_table(squares["table"])
    torch.autograd.backward((out, scores), (grad_out, grad_scores))
    sums = {name: x.grad for name, x in squares.items()} | {"out": out.detach(), "lse": torch.ones_like(grad_lse)}
    if "sinks" in squares:
        sums["sinks"] = ((1 - weights.sum(3)).square() * by_query[..., 0]).sum((0, 2))
    return {name: x.clamp_min(least).sqrt() for name, x in sums.items()}
