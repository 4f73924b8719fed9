"""Prints the error table of docs/numerics.md for each backend that runs here."""

import torch

import attnmask
from attnmask import reference
from attnmask.core import dispatch

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
rules = {"segment_ids": torch.arange(611, device=device)[None] // 250, "causal": True}
pairs = reference.allowed(611, 611, device, **rules)
torch.manual_seed(0)
samples = [torch.randn(1, heads, 611, 128, device=device) for heads in (4, 2, 2, 4)]


def results(attend, dtype, compute_in):
    *qkv, grad = (x.to(dtype).to(compute_in).requires_grad_() for x in samples)
    out = attend(*qkv)
    return out, *torch.autograd.grad(out, qkv, grad)


def plain(q, k, v):
    return reference.attention(q, k, v, pairs, dtype=q.dtype)[0]


def on(backend):
    return lambda *qkv: attnmask.attention(*qkv, backend=backend, **rules)


print("| dtype | Computed by | Output | dq | dk | dv |\n|---|---|--:|--:|--:|--:|")
for dtype in torch.bfloat16, torch.float16, torch.float32:
    truth = results(plain, dtype, torch.float64)
    for name, attend in {
        "plain PyTorch": plain,
        **{f"`{name}` backend": on(name) for name in dispatch.BACKENDS},
    }.items():
        try:
            found = results(attend, dtype, dtype)
        except dispatch.Refusal:
            continue
        errors = (f"{(x - want).norm() / want.norm():.1e}" for x, want in zip(found, truth, strict=True))
        print("|", " | ".join([str(dtype).removeprefix("torch."), name, *errors]), "|")
