"""Workloads from shapes on the command line."""

from attnmask.bench import masks
from attnmask.bench.workloads import Workload

_PACKED = {"packed": True, "packed-two-way": False}  # whether causal
_OTHERS = {
    "causal": masks.causal,
    "left-padded": masks.left_padded,
    "preallocated": masks.preallocated,
    "padded-keys": masks.padded_text(),
    "pi0": masks.pi0,
    "shared-prefix": masks.shared_prefix,
    "none": masks.unmasked,
}
MASKS = (*_PACKED, *_OTHERS)
_FEWEST_KEYS = {"pi0": masks.PI0_WORDS + masks.PI0_SUFFIX, "shared-prefix": 15}


def workload(
    shape: str,
    mask: str,
    dtype: str,
    kv_heads: int | None = None,
    kv_len: int | None = None,
    doc_len: int | None = None,
    window: int | None = None,
) -> Workload:
    try:
        batch, heads, q_len, dim = map(int, shape.split(","))
    except ValueError:
        raise ValueError(f"--shape takes batch,heads,length,head size, such as 2,8,611,64; got {shape!r}.") from None
    kv_len = kv_len or q_len
    if mask not in MASKS:
        raise ValueError(f"--mask must be one of {', '.join(MASKS)}, got {mask!r}.")
    if doc_len and mask not in _PACKED:
        raise ValueError(f"--doc-len is for packed masks, not for --mask {mask}.")
    if window and mask not in ("packed", "causal", "left-padded", "preallocated"):
        raise ValueError(f"--window is for packed, causal, left-padded and preallocated, not for --mask {mask}.")
    if kv_len != q_len and mask in (*_PACKED, "shared-prefix"):
        raise ValueError(f"--mask {mask} has as many keys as queries. For a cache, use --mask left-padded.")
    fewest = 1 if mask in ("padded-keys", "none") else max(q_len, _FEWEST_KEYS.get(mask, 1))
    if kv_len < fewest:
        raise ValueError(f"--mask {mask} with {q_len} queries needs {fewest} keys or more, got {kv_len}.")
    maker = masks.packed(doc_len or 100, causal=_PACKED[mask]) if mask in _PACKED else _OTHERS[mask]
    is_cache = mask == "preallocated" or (mask == "left-padded" and q_len < kv_len)
    return Workload(batch, heads, kv_heads or heads, q_len, kv_len, dim, maker, window, dtype=dtype, train=not is_cache)
