"""The named workloads. Sizes are `(batch, heads, KV heads, queries, keys, head size)`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from attnmask.bench import masks
from attnmask.bench.masks import causal, left_padded, packed, padded_text, pi0
from attnmask.bench.models import MODELS
from attnmask.bench.results import named
from attnmask.bench.trial import Benchmark
from attnmask.bench.workloads import Workload

MAIN = {
    "pi0-b2": Workload(2, 8, 1, 611, 611, 256, pi0),
    "pi0-b32": Workload(32, 8, 1, 611, 611, 256, pi0),
    "pi0-fp32": Workload(8, 8, 1, 611, 611, 256, pi0, dtype="fp32"),
    "pi0-denoise": Workload(1, 8, 1, 51, 611, 256, pi0, train=False),
    "pack-queries": Workload(64, 12, 12, 511, 511, 64, packed(20, 0.6, causal=False)),
    "pack-gpt2": Workload(32, 12, 12, 1023, 1023, 64, packed(100)),
    "pack-sft": Workload(4, 32, 8, 8191, 8191, 128, packed(150)),
    "pack-pretrain": Workload(2, 32, 8, 16383, 16383, 128, packed(1200, 1.1)),
    "pack-sliding": Workload(2, 64, 8, 8191, 8191, 64, packed(1200), window=128),
    "window-fp32": Workload(256, 4, 4, 256, 256, 16, bias="dense", dtype="fp32"),
    "window-bf16": Workload(256, 4, 4, 256, 256, 16, bias="dense"),
    "swin-shifted": Workload(8192, 3, 3, 49, 49, 32, masks.shifted_windows, bias="dense"),
    "t5-bias": Workload(16, 12, 12, 999, 999, 64, padded_text(), bias="dense"),
    "cache-230": Workload(1, 32, 32, 8, 230, 96, left_padded, train=False),
    "cache-decode": Workload(32, 32, 8, 1, 4099, 128, left_padded, train=False),
    "cache-chunk": Workload(4, 32, 8, 333, 5001, 128, left_padded, train=False),
    "cross-700": Workload(2, 8, 8, 350, 700, 64, padded_text()),
    "cross-pixart": Workload(8, 16, 16, 4096, 300, 72, padded_text()),
    "joint-dit": Workload(2, 24, 24, 4429, 4429, 128, padded_text(333)),
    "causal-long": Workload(2, 32, 8, 8191, 8191, 128, causal),
}

EXTRA = {
    "shared-prefix": Workload(1, 32, 8, 4400, 4400, 128, masks.shared_prefix),
    "cache-30k": Workload(1, 32, 8, 1, 30000, 128, left_padded, train=False),
    "cache-static": Workload(32, 32, 8, 1, 16384, 128, masks.preallocated, train=False),
    "pack-32k": Workload(1, 8, 2, 32768, 32768, 64, packed(400)),
    "pi0-b2+unmasked": MAIN["pi0-b2"].with_feature("unmasked"),
    "pi0-b32+unmasked": MAIN["pi0-b32"].with_feature("unmasked"),
    "window-fp32+table": MAIN["window-fp32"].with_feature("table"),
    "swin-shifted+table": MAIN["swin-shifted"].with_feature("table"),
    "t5-bias+t5": MAIN["t5-bias"].with_feature("t5"),
}

UNTUNED = {
    "gqa-3": Workload(6, 15, 5, 2500, 2500, 64, packed(220)),
    "gqa-7": Workload(3, 28, 4, 5003, 5003, 128, packed(330)),
    "gqa-16": Workload(2, 64, 4, 3001, 3001, 128, packed(500)),
    "gqa-7-decode": Workload(11, 28, 4, 1, 9001, 128, left_padded, train=False),
    "gqa-16-chunk": Workload(3, 64, 4, 37, 12345, 128, left_padded, train=False),
    "dim-40": Workload(6, 8, 8, 4096, 77, 40, padded_text()),
    "dim-80": Workload(3, 16, 16, 6100, 6100, 80, packed(700, 0.5, causal=False)),
    "dim-96": Workload(5, 32, 32, 2049, 2049, 96, packed(260)),
    "dim-192": Workload(2, 16, 16, 3333, 3333, 192, packed(600)),
    "dim-512": Workload(2, 8, 2, 2200, 2200, 512, packed(400)),
    "fp16-pack": Workload(7, 16, 16, 1900, 1900, 64, packed(170), dtype="fp16"),
    "fp16-cross": Workload(5, 20, 20, 1024, 231, 64, padded_text(), dtype="fp16"),
    "docs-8": Workload(24, 12, 12, 700, 700, 64, packed(8, 0.5, causal=False)),
    "docs-50": Workload(9, 16, 4, 3000, 3000, 128, packed(50)),
    "docs-4k": Workload(2, 16, 4, 20000, 20000, 128, packed(4000, 0.7)),
    "batch-1-pack": Workload(1, 14, 2, 1500, 1500, 64, packed(120)),
    "batch-1-causal": Workload(1, 32, 8, 777, 777, 128, causal),
    "pi0-867": Workload(5, 8, 1, 867, 867, 256, pi0),
    "window-144": Workload(500, 6, 6, 144, 144, 32, masks.shifted_windows, bias="window"),
    "pack-128k": Workload(1, 16, 4, 131072, 131072, 128, packed(2000, 1.1)),
    "sliding-128k": Workload(1, 16, 4, 131072, 131072, 128, causal, window=4096),
}

_FEATURE_BASE = replace(MAIN["pack-gpt2"], batch=16, heads=16, kv_heads=4, q_len=1024, kv_len=1024)
FEATURED = {"base": _FEATURE_BASE} | {
    f"base+{feature}": _FEATURE_BASE.with_feature(feature)
    for feature in ("dropout", "softcap", "sinks", "bias", "key-bias", "t5", "alibi", "table", "deterministic")
}

CPU = {
    "cpu-pack-3k": Workload(2, 4, 4, 3000, 3000, 64, packed(100, 0.3), dtype="fp32"),
    "cpu-pack-30k": Workload(2, 4, 4, 30000, 30000, 64, packed(100, 0.3), dtype="fp32"),
    "cpu-causal": Workload(2, 4, 4, 3000, 3000, 64, causal, dtype="fp32"),
}

SUITES: dict[str, Mapping[str, Benchmark]] = {
    "main": MAIN,
    "extra": EXTRA,
    "untuned": UNTUNED,
    "features": FEATURED,
    "cpu": CPU,
    "models": MODELS,
}
QUICK = ("pi0-b2", "pack-gpt2", "pack-sft", "window-fp32", "cross-700")


class Entry(NamedTuple):
    suite: str
    workload: Benchmark


ENTRIES = {name: Entry(suite, workloads[name]) for suite, workloads in SUITES.items() for name in workloads}


def with_features(name: str, entry: Entry, features: Sequence[str]) -> tuple[str, Entry]:
    for feature in features:
        if not isinstance(entry.workload, Workload):
            raise ValueError(f"{name} is a whole model, so it takes no feature.")
        if feature in name.split("+")[1:]:
            continue
        name = f"{name}+{feature}"
        entry = ENTRIES.get(name) or Entry(entry.suite, entry.workload.with_feature(feature))
    return name, entry


def select(patterns: Sequence[str]) -> dict[str, Entry]:
    """The workloads that match a suite's name, or a shell pattern; either may be followed by `+feature`s."""
    selected: dict[str, Entry] = {}
    for text in patterns:
        pattern, *features = text.split("+")
        names = named(pattern, {name: entry.suite for name, entry in ENTRIES.items()})
        selected.update(with_features(name, ENTRIES[name], features) for name in names)
    return selected
