"""Seeded random calls, with their single-process results, that come out alike on every rank."""

from dataclasses import dataclass

import torch

import attnmask
from attnmask import reference
from tests.cases import random_pairs, random_rules, random_sizes

HEADS = [(1, 1), (2, 1), (3, 3), (4, 2), (5, 5), (6, 2), (6, 3), (6, 6), (12, 3), (12, 4)]


@dataclass
class Case:
    leaves: dict  # q, k, v, and any of bias, table and sinks
    indices: tuple  # the table's
    masking: dict  # keywords of `attention`
    options: dict
    results: tuple  # out and LSE
    result_grads: tuple
    grads: dict

    def keywords(self, leaves):
        relative = attnmask.RelativeBias(leaves["table"], *self.indices) if "table" in leaves else None
        return {"bias": (relative, leaves.get("bias")), "sinks": leaves.get("sinks"), **self.masking, **self.options}


def random_case(seed):
    """Tokens that the mask leaves with no partner hold NaN."""
    rng, batch, q_len, kv_len = random_sizes(seed)
    heads, kv_heads = rng.choice(HEADS)
    batch *= rng.choice([1, 1, 2])
    masking, allowed = _random_masking(rng, batch, heads, q_len, kv_len)
    shapes = {"q": (batch, heads, q_len, 4), "k": (batch, kv_heads, kv_len, 4), "v": (batch, kv_heads, kv_len, 3)}
    if rng.random() < 0.4:
        shapes["bias"] = [rng.choice([1, size, size]) for size in (batch, heads, q_len, kv_len)]
    if rng.random() < 0.3:
        shapes["table"] = rng.choice([1, heads]), 9
    if rng.random() < 0.3:
        shapes["sinks"] = (heads,)
    leaves = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in shapes.items()}
    indices = torch.randint(5, (q_len,)), torch.randint(5, (kv_len,))
    options = {"scale": rng.choice([None, 0.7]), "softcap": rng.choice([None, None, 2.0])}

    biases = [leaves["bias"]] if "bias" in leaves else []
    biases += [attnmask.RelativeBias(leaves["table"], *indices).to_dense()] if "table" in leaves else []
    results = reference.attention(
        *(leaves[name] for name in "qkv"), allowed, bias=tuple(biases), sinks=leaves.get("sinks"), **options
    )
    result_grads = tuple(torch.randn(x.shape, dtype=x.dtype) for x in results)
    grads = dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), result_grads), strict=True))

    leaves = {name: x.detach() for name, x in leaves.items()}
    allowed = allowed.expand(batch, heads, q_len, kv_len)
    leaves["q"][~allowed.any(3)] = torch.nan
    leaves["k"][~allowed.any((1, 2))[:, None].expand(-1, kv_heads, -1)] = torch.nan
    leaves["v"][leaves["k"][..., 0].isnan()] = torch.nan
    if rng.random() < 0.5:
        leaves |= {name: leaves[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv"}
    return Case(leaves, indices, masking, options, tuple(x.detach() for x in results), result_grads, grads)


def _random_masking(rng, batch, heads, q_len, kv_len):
    kind = rng.choice(["none", "rules", "rules", "planned", "planned", "repeated", "dense", "dense with rules"])
    if kind == "none":
        return {}, reference.allowed(q_len, kv_len)
    if kind == "dense":
        pairs = random_pairs(rng, batch, heads, q_len, kv_len)
        return {"mask": rng.choice([pairs, attnmask.Mask.from_dense(pairs)])}, pairs
    rows = batch // 2 if kind == "repeated" and batch % 2 == 0 else batch
    rules = random_rules(rng, rows, q_len, kv_len)
    allowed = reference.allowed(q_len, kv_len, **rules)
    if kind == "dense with rules":
        pairs = random_pairs(rng, batch, heads, q_len, kv_len)
        return {"mask": pairs, **rules}, allowed & pairs
    if kind == "rules":
        return rules, allowed
    mask = attnmask.Mask(**rules, q_len=q_len, kv_len=kv_len, repeat_batch=kind == "repeated")
    return {"mask": mask}, allowed.repeat(batch // len(allowed), 1, 1, 1)


def assert_same(actual, expected, what):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, msg=lambda text: f"{what}: {text}")


def kept_weights(attend, batch, heads, length):
    """Which weights dropout keeps: with equal scores and v the identity, the output is the weights."""
    q = torch.zeros(batch, heads, length, length)
    return attend(q, q, torch.eye(length).expand_as(q).contiguous()) != 0


def assert_independent_rows(kept):
    """With 64 or more keys at even odds, two rows are equal only if they drew the same numbers."""
    rows = kept.flatten(0, 2)
    assert len(rows.unique(dim=0)) == len(rows)
    assert abs(rows.float().mean() - 0.5) < 0.03
