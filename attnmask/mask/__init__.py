"""`Mask`: rules or dense pairs, planned once and used in any number of calls."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from attnmask.core.errors import key_length_error, require_4d, require_tensor
from attnmask.core.library import tile_rows, unexpanded, whole
from attnmask.core.plan import TAG, WORD, Plan, allowed_pairs, check_plan
from attnmask.core.rules import Rules
from attnmask.mask import planning
from attnmask.mask.rules import Window, as_flag, check_rules, common_batch, window_bounds

_PAIRS_PER_CHUNK = 2**25


class Mask:
    """Which keys each query sees. A pair is allowed when every given rule allows it.

    Args:
        segment_ids: `[B, Lk]`, any integers in any order. A query sees the keys with its own id.
        pad_id: Tokens with this id see nothing and are seen by nothing.
        q_segment_ids: `[B, Lq]`, the queries' ids where they are not among the keys.
        key_mask: `[B, Lk]`. False or 0 hides a key from every query.
        kv_lengths: `[B]`, the filled part of a preallocated cache.
        causal: A query sees keys up to its own position.
        block_starts: `[B, Lk]`. Non-zero opens a block; a query sees its own block and all before it.
        window: `(left, right)`: keys from `position - left` to `position + right`. None is no bound.
        q_offset: Int or `[B]`, the first query's position among the keys. By default the queries come last.
        branch_ids: `[B, Lk]`. Within a segment, all see branch 0, and any other branch is seen only by itself.
        repeat_batch: Lets a rule's batch `n` divide the call's; row `b` then uses row `b % n`.
        q_len, kv_len, device: Needed only where the tensors do not tell. `q_len` defaults to `kv_len`.
    """

    def __init__(
        self,
        *,
        segment_ids: Tensor | None = None,
        pad_id: int | None = None,
        q_segment_ids: Tensor | None = None,
        key_mask: Tensor | None = None,
        kv_lengths: Tensor | None = None,
        causal: bool = False,
        block_starts: Tensor | None = None,
        window: Window | None = None,
        q_offset: int | Tensor | None = None,
        branch_ids: Tensor | None = None,
        repeat_batch: bool = False,
        q_len: int | None = None,
        kv_len: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        rules = check_rules(
            segment_ids=segment_ids,
            pad_id=pad_id,
            q_segment_ids=q_segment_ids,
            key_mask=key_mask,
            kv_lengths=kv_lengths,
            causal=causal,
            block_starts=block_starts,
            window=window,
            q_offset=q_offset,
            branch_ids=branch_ids,
            repeat_batch=repeat_batch,
            q_len=q_len,
            kv_len=kv_len,
            device=device,
        )
        self._plan = Plan(*planning.plan_rules(*rules))
        self._repeat_batch = repeat_batch
        self._any_q_len = False

    @classmethod
    def _from_plan(cls, plan: Iterable[Any], repeat_batch: bool = False, any_q_len: bool = False) -> "Mask":
        mask = object.__new__(cls)
        mask._plan, mask._repeat_batch, mask._any_q_len = Plan(*plan), repeat_batch, any_q_len
        return mask

    @classmethod
    def from_position_ids(cls, position_ids: Tensor, causal: bool = True, **rules: Any) -> "Mask":
        """A packed mask from `[B, L]` positions: a segment starts wherever they do not rise by one."""
        require_tensor("position_ids", position_ids)
        if position_ids.dim() != 2:
            raise ValueError(
                f"position_ids must be [batch, length], got shape {list(position_ids.shape)}. "
                "Of multi-axis rotary positions, pass the text axis."
            )
        if position_ids.is_floating_point() or position_ids.dtype == torch.bool:
            raise TypeError(f"position_ids must be integer, got {position_ids.dtype}. Use .long().")
        if rules.get("pad_id") is not None or rules.get("segment_ids") is not None:
            raise ValueError("from_position_ids numbers the segments itself. Hide padding with key_mask.")
        positions = whole(position_ids).long()
        segment_ids = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
        return cls(**{**rules, "segment_ids": segment_ids, "causal": causal})

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        q_len: int,
        kv_len: int,
        *,
        causal: bool = False,
        window: Window | None = None,
    ) -> "Mask":
        """One row of packed sequences. `causal` and `window` align each sequence's last query with its last key."""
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
        left, right = window_bounds(window)
        return cls._from_plan(
            planning.plan_offsets(
                whole(cu_seqlens_q), whole(cu_seqlens_k), q_len, kv_len, left, 0 if as_flag("causal", causal) else right
            )
        )

    @classmethod
    def from_dense(cls, mask: Tensor, **rules: Any) -> "Mask":
        """Plans a bool `[B|1, H|1, Lq|1, Lk]` tensor, True where a query sees a key. No causality is added."""
        require_tensor("mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(
                f"A tensor mask must be bool, got {mask.dtype}. For a 0/1 mask use .bool(); pass an additive one "
                "as bias=, and segment ids as segment_ids=."
            )
        require_4d("mask", mask)
        mask = whole(mask)
        batch, _, q_len, kv_len = mask.shape
        any_q_len = q_len == 1 and not rules.keys() - {"kv_len", "device", "repeat_batch"}
        if q_len == 1 and rules.get("q_segment_ids") is not None:
            q_len = rules["q_segment_ids"].shape[-1]
        checked = _rules_beside_pairs(rules, batch, q_len, kv_len, mask.device)
        if mask.shape[2] != 1 and mask.shape[2] != checked.q_len:
            raise ValueError(f"mask covers {q_len} queries but there are {checked.q_len}. Its rows are the queries.")
        repeat_batch = rules.get("repeat_batch", False)
        mask = unexpanded(mask, (1, 2))
        if mask.shape[2] == 1:
            key_mask = mask[:, :, 0]
            if checked.key_mask is not None:
                key_mask = tile_rows(key_mask, checked.batch)
                key_mask = key_mask & tile_rows(checked.key_mask, checked.batch).bool()
            return cls._from_plan(planning.plan_rules(*checked._replace(key_mask=key_mask)), repeat_batch, any_q_len)
        return cls._from_plan(planning.plan_pairs([mask], checked), repeat_batch)

    @classmethod
    def from_function(
        cls,
        mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        batch: int | None,
        heads: int | None,
        q_len: int,
        kv_len: int,
        device: torch.device | str | None = None,
        **rules: Any,
    ) -> "Mask":
        """Plans FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`. A batch or head count of None broadcasts."""
        from torch.nn.attention.flex_attention import create_mask

        batch, heads = 1 if batch is None else batch, 1 if heads is None else heads
        checked = _rules_beside_pairs(rules, batch, q_len, kv_len, device)

        def rows(first: int, count: int) -> Tensor:
            shape = (batch, heads, count, kv_len)
            if batch * heads * count * kv_len == 0:
                return torch.zeros(shape, dtype=torch.bool, device=checked.device)
            pairs = create_mask(lambda b, h, i, j: mask_mod(b, h, i + first, j), *shape, checked.device)
            if pairs.dtype != torch.bool or pairs.dim() != 4:
                raise TypeError(f"mask_mod must return one bool for each pair, got {pairs.dtype}{[*pairs.shape[4:]]}.")
            return pairs

        chunks: Iterable[Tensor]
        if (
            torch.compiler.is_exporting() or batch * heads * q_len * kv_len <= _PAIRS_PER_CHUNK
        ):  # a loop would fix q_len
            chunks = [rows(0, q_len)]
        else:
            step = max(1, _PAIRS_PER_CHUNK // (batch * heads * kv_len * WORD)) * WORD
            chunks = (rows(first, min(step, q_len - first)) for first in range(0, q_len, step))
        return cls._from_plan(planning.plan_pairs(chunks, checked), rules.get("repeat_batch", False))

    @property
    def plan(self) -> list[Tensor]:
        """The planned tensors, for the `plan=` argument of `torch.ops.attnmask.attention`."""
        return [tensor for tensor in self._plan if tensor is not None]

    @property
    def shape(self) -> torch.Size:
        """`[B|1, H|1, Lq, Lk]`, the shape of `to_dense()`."""
        batch, heads, _, q_len = self._plan.queries.shape
        return torch.Size((batch, heads, q_len, self._plan.keys.shape[3]))

    @property
    def device(self) -> torch.device:
        return self._plan.queries.device

    def to(self, device: torch.device | str | int) -> "Mask":
        plan = planning.move(self.plan, device)
        return self._from_plan(plan, self._repeat_batch, self._any_q_len)

    def to_dense(self) -> Tensor:
        """Bool `[B|1, H|1, Lq, Lk]`, True where a query sees a key."""
        return allowed_pairs(self._plan, *(torch.arange(length, device=self.device) for length in self.shape[2:]))

    def __getstate__(self) -> tuple[list[Tensor], list[bool]]:
        return self.plan, _flags(self)

    def __setstate__(self, state: tuple[list[Any], list[bool]]) -> None:
        check_plan(state[0])  # the file may not have come from a Mask
        self._plan, (self._repeat_batch, self._any_q_len) = Plan(*state[0]), state[1]

    def __repr__(self) -> str:
        return f"Mask(shape={list(self.shape)}, device={self.device})"

    def __str__(self) -> str:
        from attnmask.mask.picture import draw

        return draw(self)

    def _plan_for(self, q: Tensor, k: Tensor) -> Plan:
        """The plan, once it is known to fit this call."""
        plan = self._plan
        batch, heads, _, q_len = plan.queries.shape
        call_batch, call_heads, call_q_len, _ = q.shape
        if plan.keys.shape[3] != k.shape[2]:
            raise key_length_error("The mask", plan.keys.shape[3], k.shape[2])
        if batch != call_batch and batch != 1 and not (self._repeat_batch and batch and call_batch % batch == 0):
            raise ValueError(
                f"The mask has batch {batch} but q has batch {call_batch}. A mask's batch must be 1 or q's; "
                "with repeat_batch=True it may divide q's."
            )
        if heads != 1 and heads != call_heads:
            raise ValueError(f"The mask has {heads} heads but q has {call_heads}. Its heads must be 1 or q's.")
        if plan.queries.device != q.device:
            raise ValueError(f"The mask is on {self.device} but q is on {q.device}. Build it there, or use mask.to().")
        if q_len == call_q_len:
            return plan
        if self._any_q_len:
            return Mask.from_dense(plan.keys[:, :, TAG : TAG + 1] >= 0, q_len=call_q_len)._plan
        raise ValueError(
            f"The mask covers {q_len} queries but q has {call_q_len}. Build it with q_len={call_q_len}: "
            "q_len defaults to the number of keys."
        )


def _rules_beside_pairs(
    rules: dict[str, Any], batch: int, q_len: int, kv_len: int, device: torch.device | str | None
) -> Rules:
    """The further rules of a mask whose pairs have the given sizes."""
    checked = check_rules(**{"q_len": q_len, "kv_len": kv_len, "device": device, **rules})
    if checked.kv_len != kv_len:
        raise key_length_error("mask", kv_len, checked.kv_len)
    if device is not None and torch.empty(0, device=device).device != torch.empty(0, device=checked.device).device:
        raise ValueError(f"mask is on {device} but is needed on {checked.device}. Move it with .to().")
    batches = {"mask": batch, "another rule": checked.batch}
    return checked._replace(batch=common_batch(batches, rules.get("repeat_batch", False)))


def _flags(mask: Mask) -> list[bool]:
    return [mask._repeat_batch, mask._any_q_len]


pytree.register_pytree_node(
    Mask,
    lambda mask: ([mask.plan], _flags(mask)),
    lambda children, flags: Mask._from_plan(next(iter(children)), *flags),
    serialized_type_name="attnmask.Mask",
    flatten_with_keys_fn=lambda mask: ([(cast(pytree.KeyEntry, pytree.GetAttrKey("plan")), mask.plan)], _flags(mask)),
)
torch.serialization.add_safe_globals([Mask])  # a saved exported program holds its example inputs
