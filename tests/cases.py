"""Seeded random masks and calls. A failing seed is a whole bug report."""

import os
import random

import torch

# Both sides of the edges of words and tiles.
LENGTHS = [1, 2, 5, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 97, 127, 128, 129, 150]


def seeds(count):
    """The first `count`, or for a long run the range in ATTNMASK_SEEDS, such as "0:2000"."""
    return range(*map(int, os.environ.get("ATTNMASK_SEEDS", str(count)).split(":")))


def random_ids(rng, batch, length):
    """Runs, recurring runs or scattered ids, with values that collide if they are narrowed to 32 bits."""
    style = rng.choice(["runs", "runs", "recurring", "scattered"])
    if style == "scattered":
        small = torch.randint(rng.choice([2, 3, length + 1]), (batch, length))
    else:
        small = (torch.rand(batch, length) < rng.choice([0.01, 0.05, 0.3])).cumsum(1)
        small = small % 3 if style == "recurring" else small
    kind = rng.choice(["long", "long", "wide", "int32", "uint8", "bool"])
    if kind == "wide":
        return small * rng.choice([2**32, -(2**40)])
    return small % 2 == 1 if kind == "bool" else small.to(getattr(torch, kind))


def random_rules(rng, batch, q_len, kv_len):
    def rows():
        return rng.choice([1, batch, batch])

    def chance(p):
        return rng.random() < p

    rules = {}
    order = rng.choice(["none", "causal", "causal", "blocks"])
    if order == "causal":
        rules["causal"] = True
        if chance(0.3):
            rules["branch_ids"] = random_ids(rng, rows(), kv_len)
    if order == "blocks":
        starts = torch.rand(rows(), kv_len) < rng.choice([0.02, 0.2])
        rules["block_starts"] = starts.to(rng.choice([torch.bool, torch.long, torch.bfloat16]))
    if chance(0.7):
        rules["segment_ids"] = ids = random_ids(rng, rows(), kv_len)
        if chance(0.5):
            rules["pad_id"] = int(rng.choice(ids.flatten().tolist()))
        if chance(0.2) or (q_len != kv_len and order == "none"):
            picks = torch.randint(kv_len, (len(ids), q_len))
            rules["q_segment_ids"] = ids.gather(1, picks.sort().values if chance(0.5) else picks).long()
            rules["q_segment_ids"][:, rng.randrange(q_len)] = 77
    if chance(0.3):
        scattered = torch.rand(rows(), kv_len) < rng.choice([0.1, 0.9])
        rules["key_mask"] = scattered if chance(0.4) else random_ids(rng, rows(), kv_len)
    if chance(0.2):
        rules["kv_lengths"] = torch.randint(-1, kv_len + 3, (rows(),), dtype=rng.choice([torch.int32, torch.long]))
    if chance(0.3):
        rules["window"] = tuple(rng.choice([None, 0, 1, 7, 40, 2**62]) for _ in range(2))
    if chance(0.2) or q_len > kv_len:
        rules["q_offset"] = torch.randint(-q_len // 2, kv_len, (rows(),))
    elif chance(0.15):
        rules["q_offset"] = rng.randint(0, kv_len - q_len)
    return rules


def random_sizes(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_len = rng.choice(LENGTHS)
    return rng, rng.choice([1, 2, 3]), kv_len if rng.random() < 0.5 else rng.choice(LENGTHS), kv_len


def random_pairs(rng, batch, heads, q_len, kv_len):
    """A dense mask of noise, of whole blocks or of bands, that may broadcast."""
    shape = rng.choice([1, batch]), rng.choice([1, heads]), rng.choice([1, q_len, q_len, q_len]), kv_len
    style = rng.choice(["noise", "blocks", "bands"])
    if style == "noise":
        return torch.rand(shape) < rng.choice([0.02, 0.5, 0.99])
    i, j = torch.arange(shape[2])[:, None], torch.arange(kv_len)
    if style == "bands":
        return (i - j - torch.randint(-20, 20, (*shape[:2], 1, 1))).abs() < rng.choice([3, 50])
    side = rng.choice([16, 32, 64])
    return (torch.rand(*shape[:2], q_len // side + 1, kv_len // side + 1) < 0.6)[:, :, i // side, j // side]


def on_device(tree, device):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), tree)
