"""Checks a mask's rules and brings them into the one form that the planners read."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attnmask.core.errors import key_length_error, require_tensor
from attnmask.core.library import whole
from attnmask.core.rules import Rules
from attnmask.mask.keywords import Window

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1

# The rules with a value for each key.
PER_KEY = ("segment_ids", "key_mask", "block_starts", "branch_ids")


def check_rules(keywords: Mapping[str, Any]) -> Rules:
    """Of the `MaskKeywords` that `given_rules` has let through."""
    get: Any = keywords.get
    segment_ids, q_segment_ids, pad_id = get("segment_ids"), get("q_segment_ids"), get("pad_id")
    q_offset, kv_lengths = get("q_offset"), get("kv_lengths")
    q_offsets = q_offset if isinstance(q_offset, Tensor) else None
    offset = None if q_offset is None or isinstance(q_offset, Tensor) else _q_offset(q_offset)
    per_key = {name: whole(keywords[name]) for name in PER_KEY if name in keywords}
    per_token = per_key if q_segment_ids is None else per_key | {"q_segment_ids": whole(q_segment_ids)}
    per_row = {}
    for name, rule in (("kv_lengths", kv_lengths), ("q_offset", q_offsets)):
        if rule is not None:
            per_row[name] = _checked_per_row(name, whole(rule))
    for name, rule in per_token.items():
        _check_per_token(name, rule)

    if segment_ids is None and (pad_id is not None or q_segment_ids is not None):
        name = "q_segment_ids" if pad_id is None else "pad_id"
        raise ValueError(f"{name} needs segment_ids, the keys' ids. To hide padded keys only, pass key_mask.")
    causal = as_flag("causal", get("causal", False))
    if causal and "block_starts" in per_key:
        raise ValueError("causal and block_starts exclude each other. To make tokens causal, start a block at each.")
    if "branch_ids" in per_key and not causal:
        raise ValueError("branch_ids needs causal=True: without it, a prompt could not be shared by its branches.")

    q_len, kv_len = _lengths(per_key, q_segment_ids, get("q_len"), get("kv_len"))
    placed = causal or "block_starts" in per_key or q_offset is not None
    if segment_ids is not None and q_segment_ids is None and not placed and q_len != kv_len:
        raise ValueError(
            f"segment_ids is ambiguous with {q_len} queries and {kv_len} keys. To hide padded keys, pass key_mask; "
            "to give the queries ids, pass q_segment_ids, or q_offset where they are among the keys."
        )
    left, right = window_bounds(get("window"))
    tensors = per_token | per_row
    rules = Rules(
        segment_ids=tensors.get("segment_ids"),
        q_segment_ids=tensors.get("q_segment_ids"),
        key_mask=tensors["key_mask"][:, None] if "key_mask" in tensors else None,
        block_starts=tensors.get("block_starts"),
        branch_ids=tensors.get("branch_ids"),
        kv_lengths=tensors.get("kv_lengths"),
        q_offsets=tensors.get("q_offset"),
        batch=common_batch({name: rule.shape[0] for name, rule in tensors.items()}, get("repeat_batch", False)),
        q_len=q_len,
        kv_len=kv_len,
        q_offset=offset,
        left=left,
        right=0 if causal else right,
        pad_id=None if pad_id is None else _pad_id(pad_id),
        device=_common_device(tensors, get("device")),
    )
    if rules.queries_among_keys and q_offsets is None and (offset is not None or kv_lengths is None):
        first = kv_len - q_len if offset is None else offset
        if first < 0 or first + q_len > kv_len:
            raise ValueError(
                f"{q_len} queries at q_offset {first} do not lie among the {kv_len} keys, so they have no segment, "
                "block or branch. Correct q_offset, or pass q_segment_ids."
            )
    return rules


def check_cu_seqlens(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        require_tensor(name, offsets)
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {offsets.dtype}.")
        if offsets.dim() != 1 or offsets.shape[0] == 0:
            raise ValueError(f"{name} must be [sequences + 1], got shape {list(offsets.shape)}.")
    if cu_seqlens_q.shape != cu_seqlens_k.shape or cu_seqlens_q.device != cu_seqlens_k.device:
        raise ValueError(
            f"cu_seqlens_q has {cu_seqlens_q.shape[0]} offsets on {cu_seqlens_q.device} but cu_seqlens_k has "
            f"{cu_seqlens_k.shape[0]} on {cu_seqlens_k.device}. Both must describe the same sequences."
        )


def as_flag(name: str, value: bool) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def window_bounds(window: Window | None) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), got {window!r}. The last n keys are window=(n - 1, 0).")
    left, right = (None if bound is None else _integer("A window bound", bound) for bound in window)
    if (left is not None and left < 0) or (right is not None and right < 0):
        raise ValueError(f"window bounds must be 0 or more, got {tuple(window)}. For no bound, pass None.")
    return None if _beyond_int64(left) else left, None if _beyond_int64(right) else right


def common_batch(batches: dict[str, int], repeat_batch: bool) -> int:
    """The fewest rows that a plan needs to serve all the named batch sizes."""
    batch, source = 1, ""
    for name, rows in batches.items():
        if batch == 1:
            batch, source = rows, name
        elif rows != 1 and rows != batch:
            if not repeat_batch or batch * rows == 0:
                raise ValueError(
                    f"{name} has batch {rows} but {source} has batch {batch}. A rule's batch must be 1 or the "
                    "call's; with repeat_batch=True it may divide the call's."
                )
            if batch % rows != 0:
                batch = rows if rows % batch == 0 else math.lcm(int(batch), int(rows))
    return batch


def _integer(name: str, value: int) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value
    if isinstance(value, Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}.")
    return operator.index(value)


def _beyond_int64(value: int | None) -> bool:
    return isinstance(value, int) and not _INT64_MIN <= value <= _INT64_MAX  # a SymInt fits, and needs no guard


def _q_offset(q_offset: int) -> int:
    q_offset = _integer("q_offset", q_offset)
    if _beyond_int64(q_offset):
        raise ValueError(f"q_offset {q_offset} does not fit an int64.")
    return q_offset


def _pad_id(pad_id: int) -> int:
    pad_id = _integer("pad_id", pad_id)
    if not -(2**63) <= pad_id < 2**64:
        raise ValueError(f"pad_id {pad_id} does not fit 64 bits, so no id can equal it.")
    return pad_id - 2**64 if pad_id >= 2**63 else pad_id + 0  # ids are compared as int64; `+ 0` turns a bool to an int


def _check_per_token(name: str, rule: Tensor) -> None:
    require_tensor(name, rule)
    if rule.dim() != 2:
        fix = f"Add the batch axis with {name}[None]." if rule.dim() == 1 else "Pass a 4D mask as mask= instead."
        raise ValueError(f"{name} must be [batch, length], got shape {list(rule.shape)}. {fix}")
    if rule.is_complex() or (rule.is_floating_point() and name != "block_starts"):
        fix = "For a 0/1 mask use .bool(); pass an additive one as bias=." if name == "key_mask" else "Use .long()."
        raise TypeError(f"{name} must be bool or integer, got {rule.dtype}. {fix}")


def _checked_per_row(name: str, rule: Tensor) -> Tensor:
    require_tensor(name, rule)
    if rule.dim() > 1:
        raise ValueError(f"{name} must be [batch], got shape {list(rule.shape)}. Pass one number for each row.")
    if rule.is_floating_point() or rule.is_complex() or rule.dtype == torch.bool:
        raise TypeError(f"{name} must be integer, got {rule.dtype}. Use .long().")
    return rule if rule.dim() else rule[None]


def _lengths(
    per_key: dict[str, Tensor], q_segment_ids: Tensor | None, q_len: int | None, kv_len: int | None
) -> tuple[int, int]:
    for name, rule in per_key.items():
        if kv_len is None:
            kv_len = rule.shape[1]
        elif rule.shape[1] != kv_len:
            raise key_length_error(name, rule.shape[1], kv_len)
    if kv_len is None:
        raise ValueError("No rule tells the number of keys. Pass kv_len=, or pass the rules to attention() itself.")
    if q_len is None:
        q_len = kv_len if q_segment_ids is None else q_segment_ids.shape[1]
    elif q_segment_ids is not None and q_segment_ids.shape[1] != q_len:
        raise ValueError(
            f"q_segment_ids covers {q_segment_ids.shape[1]} queries but there are {q_len}. Pass one id for each query."
        )
    q_len, kv_len = _integer("q_len", q_len), _integer("kv_len", kv_len)
    if q_len < 0 or kv_len < 0:
        raise ValueError(f"q_len and kv_len must be 0 or more, got {q_len} and {kv_len}.")
    return q_len, kv_len


def _common_device(tensors: dict[str, Tensor], device: torch.device | str | None) -> torch.device:
    common, source = None if device is None else torch.device(device), "the mask is for"
    for name, rule in tensors.items():
        found = rule.device
        if common is not None and (found.type != common.type or common.index not in (None, found.index or 0)):
            raise ValueError(f"{name} is on {found} but {source} {common}. Move it with .to('{common}').")
        common, source = found, f"{name} is on"
    return torch.empty(0).device if common is None else common
