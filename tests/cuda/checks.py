"""Compares backend="cuda" with the dense reference."""

import torch

import attnmask
from attnmask import reference
from attnmask.cuda_backend import heuristics, runtime
from tests.cases import on_device

NAMES = "out", "lse", "dq", "dk", "dv", "dsinks"


def inputs(batch, heads, kv_heads, q_len, kv_len, dim, value_dim=None, dtype=torch.bfloat16):
    shapes = (q_len, heads, dim), (kv_len, kv_heads, dim), (kv_len, kv_heads, value_dim or dim)
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


def use_card(monkeypatch, multiprocessors):
    monkeypatch.setattr(runtime, "card", lambda device: runtime.Card(multiprocessors, 2**20))


def use_tilings(monkeypatch, suits, splits=1):
    """Overrides the choice among tilings, so that every one of them meets every kind of mask."""

    def launches(table, sizes, card, work):
        launch = heuristics._launch(table, sizes, card, work, suits)
        count = max(min(splits, work.max_splits), 1)
        return (launch._replace(splits=count, draws_tickets=launch.draws_tickets or count > 1),)

    monkeypatch.setattr(heuristics, "_launches", launches)
    for name in "by_query", "by_key":
        cached = getattr(heuristics, name)
        monkeypatch.setattr(heuristics, name, getattr(cached, "__wrapped__", cached))


def results(attend, leaves, grad_out, grad_lse):
    leaves = [x.detach().requires_grad_() for x in leaves]
    out, lse = attend(*leaves)
    gradients = torch.autograd.grad((out, lse), leaves, (grad_out.to(out), grad_lse.to(lse)))
    return [x.detach().cpu().double() for x in (out, lse, *gradients)]


def check(device, qkv, rules=None, pairs=None, sinks=None, **options):
    """Both passes, with NaN in every dead token. The error may be twice plain PyTorch's, and two ulps more."""
    q, k, v = qkv
    (batch, heads, q_len, _), (_, kv_heads, kv_len, value_dim) = q.shape, v.shape
    rules = dict(rules or {})
    mask = None
    if pairs is not None:
        mask = attnmask.Mask.from_dense(pairs.to(device), **on_device(rules, device))
    elif rules:
        mask = attnmask.Mask(q_len=q_len, kv_len=kv_len, device=device, **on_device(rules, device))
    repeats = rules.pop("repeat_batch", False)
    allowed = reference.allowed(q_len, kv_len, **rules) & (True if pairs is None else pairs)
    allowed = allowed.repeat(batch // len(allowed) if repeats else 1, 1, 1, 1).expand(batch, heads, q_len, kv_len)
    dead_queries = ~allowed.any(3, keepdim=True)
    dead_keys = ~allowed.any(2).unflatten(1, (kv_heads, -1)).any(2)[..., None]
    grad_out, grad_lse = torch.randn(batch, heads, q_len, value_dim).to(q.dtype), torch.randn(batch, heads, q_len)
    extra = [] if sinks is None else [sinks]

    def dense(dtype):
        def attend(q, k, v, sinks=None):
            return reference.attention(q, k, v, allowed, sinks=sinks, dtype=dtype, **options)

        return results(attend, [x.to(dtype) for x in (*qkv, *extra)], grad_out, grad_lse)

    def ours(q, k, v, sinks=None):
        return attnmask.attention(q, k, v, mask, sinks=sinks, return_lse=True, backend="cuda", **options)

    def spoiled(x, dead):
        return x.clone().masked_fill_(dead, torch.nan)

    leaves = on_device([spoiled(q, dead_queries), spoiled(k, dead_keys), spoiled(v, dead_keys), *extra], device)
    found = results(ours, leaves, spoiled(grad_out, dead_queries), grad_lse)
    for name, got, truth, plain in zip(NAMES, found, dense(torch.float64), dense(q.dtype), strict=False):
        finite = truth.isfinite()
        assert torch.equal(got[~finite], truth[~finite]), name
        error, plain_error, size = (x.where(finite, 0).abs().max() for x in (got - truth, plain - truth, truth))
        bound = 2 * plain_error.nan_to_num(0, 0) + 2 * torch.finfo(q.dtype).eps * size + 1e-5
        assert error <= (1e-5 * (1 + size) if name == "lse" else bound), name
    for name, got, dead in zip(NAMES, found, (dead_queries, None, dead_queries, dead_keys, dead_keys), strict=False):
        assert dead is None or not got.where(dead, 0).any(), f"{name} is not zero for a dead token"
    return found
