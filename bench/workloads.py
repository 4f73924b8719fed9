"""A workload: the shapes, mask and features of one attention call."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from attnmask.bench import masks
from attnmask.bench.problem import Problem
from attnmask.bench.trial import DTYPES
from attnmask.core.limits import MAX_HEAD_SIZE

# Multiply-adds, or their worth in other work, that keep a CPU's call to tens of milliseconds.
_CPU_BUDGET = 7e8

FEATURES: dict[str, dict[str, Any]] = {
    "dropout": {"dropout_p": 0.1},
    "softcap": {"softcap": 2.0},  # low enough that a contender which ignored it would fail its check
    "sinks": {"sinks": True},
    "bias": {"bias": "dense"},
    "key-bias": {"bias": "keys"},
    "t5": {"bias": "t5"},
    "alibi": {"bias": "alibi"},
    "table": {"bias": "window"},
    "deterministic": {"deterministic": True},
    "unmasked": {"mask": masks.unmasked, "window": None},
}


@dataclass(frozen=True)
class Workload:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    mask: masks.MaskMaker = masks.unmasked
    window: int | None = None  # how many keys a causal query sees, its own included
    bias: str | None = None  # "dense", "t5" and "window" are learned; "keys" and "alibi" are fixed
    softcap: float | None = None
    sinks: bool = False
    dropout_p: float = 0.0
    deterministic: bool = False
    dtype: str = "bf16"
    train: bool = True

    def __post_init__(self) -> None:
        if min(self.batch, self.heads, self.kv_heads, self.q_len, self.kv_len, self.dim) < 1:
            raise ValueError(f"Every size must be 1 or more, got {self.describe()}.")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads are no multiple of {self.kv_heads} KV heads.")
        if self.dim > MAX_HEAD_SIZE:
            raise ValueError(f"Head sizes run up to {MAX_HEAD_SIZE}, got {self.dim}.")
        if self.dtype not in DTYPES:
            raise ValueError(f"The dtype must be one of {', '.join(DTYPES)}, got {self.dtype!r}.")
        if self.bias == "window" and not self.q_len == self.kv_len == math.isqrt(self.kv_len) ** 2:
            raise ValueError(f"A window's table needs a square number of queries and keys, got {self.describe()}.")

    @property
    def phases(self) -> tuple[str, ...]:
        return ("forward", "mask", "train") if self.train else ("forward", "mask")

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def describe(self) -> str:
        q, k = [self.batch, self.heads, self.q_len, self.dim], [self.batch, self.kv_heads, self.kv_len, self.dim]
        return f"{self.dtype} q{q} k{k}".replace(", ", ",")

    def with_feature(self, feature: str) -> "Workload":
        if feature not in FEATURES:
            raise ValueError(f"There is no feature {feature!r}. The features are {', '.join(FEATURES)}.")
        return replace(self, **FEATURES[feature])

    def scaled_down(self) -> "Workload":
        """Small enough for a CPU, in fp32. Head size, GQA ratio and document lengths stay; length goes last."""
        w = replace(self, dtype="fp32")
        while w._cost() > _CPU_BUDGET:
            if w.batch > 2 or (w.batch == 2 and w.kv_heads == 1):
                w = replace(w, batch=(w.batch + 1) // 2)
            elif w.kv_heads > 1:
                w = replace(w, heads=w.kv_heads // 2 * w.group, kv_heads=w.kv_heads // 2)
            elif w.bias == "window":
                side = math.isqrt(w.kv_len) - 1
                w = replace(w, q_len=side**2, kv_len=side**2)
            else:
                w = replace(w, q_len=math.ceil(w.q_len * 0.9), kv_len=math.ceil(w.kv_len * 0.9))
        return w

    def _cost(self) -> int:
        pairs, tokens = self.heads * self.q_len * self.kv_len, self.heads * self.q_len + self.kv_heads * self.kv_len
        return self.batch * (pairs * (self.dim + 64) + tokens * self.dim * 128)

    def arena(self, device: torch.device) -> Problem:
        return Problem(self, device)
