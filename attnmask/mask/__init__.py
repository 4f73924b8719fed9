"""`Mask`: rules or dense pairs, planned once and used in any number of calls."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from typing_extensions import Unpack

from attnmask.core.errors import key_length_error, require_4d, require_tensor
from attnmask.core.library import tile_rows, unexpanded, whole
from attnmask.core.plan import PLAN_VERSION, Plan, allowed_pairs, check_plan
from attnmask.core.rules import Rules
from attnmask.mask import picture, planning
from attnmask.mask.any_queries import AnyQueries
from attnmask.mask.keywords import MaskKeywords, RuleKeywords, Window, given_rules, lists_rules
from attnmask.mask.rules import as_flag, check_cu_seqlens, check_rules, common_batch, window_bounds

# The functions of torch that take a Mask, and what serves them. The layer above fills it.
TORCH_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_NO_PLAN = Plan._make(None for _ in Plan._fields)


class Mask:
    """Which keys each query sees. `Mask(**rules)` plans it once, for any number of calls."""

    ndim = 4  # models ask it, to tell a mask that they must still expand

    @lists_rules
    def __init__(self, **rules: Unpack[MaskKeywords]) -> None:
        """`q_len`, `kv_len` and `device` are needed only where no tensor tells. `q_len` defaults to `kv_len`."""
        given = given_rules("Mask", rules)
        checked = check_rules(given)
        self._hold(planning.plan_rules(*checked), given.get("repeat_batch", False), False, checked.local)

    def _hold(self, plan: Iterable[Any], repeat_batch: bool, any_q_len: bool, local: bool = True) -> None:
        self._local = local  # only a hint, which is not stored
        self._plan, self._repeat_batch, self._any_q_len = Plan(*plan), repeat_batch, any_q_len
        self._any_queries = AnyQueries(self._plan) if any_q_len else None

    @classmethod
    def _from_plan(
        cls, plan: Iterable[Any], repeat_batch: bool = False, any_q_len: bool = False, local: bool = True
    ) -> "Mask":
        mask = object.__new__(cls)
        mask._hold(plan, repeat_batch, any_q_len, local)
        return mask

    @classmethod
    def from_plan(cls, plan: Sequence[Tensor], repeat_batch: bool = False) -> "Mask":
        """The mask whose `plan` this is."""
        any_q_len = len(plan) == 3 and plan[2].shape == (0,)
        tensors = list(plan[:2] if any_q_len else plan)
        check_plan(tensors, any_q_len)
        return cls._from_plan(tensors, repeat_batch, any_q_len)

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
        rules = given_rules("Mask.from_position_ids", rules)
        if "pad_id" in rules or "segment_ids" in rules:
            raise ValueError("from_position_ids numbers the segments itself. Hide padding with key_mask.")
        positions = whole(position_ids).long()
        segment_ids = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
        return cls(segment_ids=segment_ids, causal=causal, **rules)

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
        check_cu_seqlens(cu_seqlens_q, cu_seqlens_k)
        left, right = window_bounds(window)
        return cls._from_plan(
            planning.plan_offsets(
                whole(cu_seqlens_q), whole(cu_seqlens_k), q_len, kv_len, left, 0 if as_flag("causal", causal) else right
            )
        )

    @classmethod
    def from_dense(cls, mask: Tensor, **keywords: Unpack[MaskKeywords]) -> "Mask":
        """Plans a bool `[B|1, H|1, Lq|1, Lk]` tensor, True where a query sees a key. No causality is added."""
        rules = given_rules("Mask.from_dense", keywords)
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
        if q_len == 1 and "q_segment_ids" in rules:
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
            plan = planning.plan_rules(*checked._replace(key_mask=key_mask))
            return cls._from_plan(plan, repeat_batch, any_q_len, checked.local)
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
        **keywords: Unpack[RuleKeywords],
    ) -> "Mask":
        """Plans FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`. A batch or head count of None broadcasts."""
        from torch.nn.attention.flex_attention import create_mask

        rules = given_rules("Mask.from_function", keywords)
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
        # In export, a loop would fix q_len.
        if torch.compiler.is_exporting() or batch * heads * q_len * kv_len <= planning.PAIRS_PER_CHUNK:
            chunks = [rows(0, q_len)]
        else:
            step = planning.queries_per_chunk(batch * heads * kv_len)
            chunks = (rows(first, min(step, q_len - first)) for first in range(0, q_len, step))
        return cls._from_plan(planning.plan_pairs(chunks, checked), rules.get("repeat_batch", False))

    @property
    def plan(self) -> list[Tensor]:
        """The planned tensors, for the `plan=` argument of `torch.ops.attnmask.attention`."""
        tensors = _tensors(self)
        # An op takes tensors alone, so an empty third one says that the mask fits any number of queries.
        return [*tensors, tensors[0].new_empty(0)] if self._any_q_len else tensors

    @property
    def shape(self) -> torch.Size:
        """`[B|1, H|1, Lq, Lk]`, the shape of `to_dense()`."""
        return self._plan.shape

    @property
    def device(self) -> torch.device:
        return self._plan.queries.device

    def to(self, device: torch.device | str | int) -> "Mask":
        if isinstance(device, torch.dtype):
            raise TypeError(f"A Mask cannot become {device}. Code that computes with its mask needs a tensor.")
        plan = planning.move(_tensors(self), device)
        return self._from_plan(plan, self._repeat_batch, self._any_q_len, self._local)

    def to_dense(self) -> Tensor:
        """Bool `[B|1, H|1, Lq, Lk]`, True where a query sees a key."""
        return allowed_pairs(self._plan, *(torch.arange(length, device=self.device) for length in self.shape[2:]))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return TORCH_FUNCTIONS[func](*args, **(kwargs or {})) if func in TORCH_FUNCTIONS else NotImplemented

    def __getstate__(self) -> tuple[list[Tensor], list[bool], int]:
        return _tensors(self), _flags(self), PLAN_VERSION

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        tensors, (repeat_batch, any_q_len) = state[:2]
        version = state[2] if len(state) > 2 else 1  # the first release stored none
        if version != PLAN_VERSION:
            raise ValueError(
                f"This Mask was saved with version {version} of the plan, and this attnmask reads version "
                f"{PLAN_VERSION}. Upgrade attnmask, or build the mask again."
            )
        check_plan(tensors, any_q_len)  # the file may not have come from a Mask
        self._hold(tensors, repeat_batch, any_q_len)

    def __repr__(self) -> str:
        return f"Mask(shape={list(self.shape)}, device={self.device})"

    def __str__(self) -> str:
        return "\n".join([repr(self), *picture.draw(self._plan)])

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
        if self._any_queries is not None:
            return self._any_queries.plan_for(call_q_len)
        raise ValueError(
            f"The mask covers {q_len} queries but q has {call_q_len}. Build it with q_len={call_q_len}: "
            "q_len defaults to the number of keys."
        )


def plan_of(mask: Mask) -> Plan:
    return mask._plan


def plan_for_call(
    caller: str, mask: Mask | Tensor | None, rules: Mapping[str, Any], q: Tensor, k: Tensor
) -> tuple[Plan, bool]:
    """The plan of what a call gives as `mask` and as keywords, and `Call.local`. With neither, its fields are None."""
    rules = given_rules(caller, rules) if rules else rules
    if isinstance(mask, Mask):
        if rules:
            raise ValueError(f"A Mask is already planned, so {', '.join(rules)} cannot be added. Pass them to Mask().")
        return mask._plan_for(q, k), mask._local
    if mask is None and not rules:
        return _NO_PLAN, False
    sized: Any = {"q_len": q.shape[2], "kv_len": k.shape[2], "device": q.device, **rules}
    if mask is None:
        checked = check_rules(sized)
        planned = Mask._from_plan(planning.plan_rules(*checked), rules.get("repeat_batch", False), local=checked.local)
    elif isinstance(mask, Tensor):
        planned = Mask.from_dense(mask, **sized)
    else:
        raise TypeError(f"mask must be a Mask or a bool tensor, got {type(mask).__name__}.")
    return planned._plan_for(q, k), planned._local


def _rules_beside_pairs(
    rules: dict[str, Any], batch: int, q_len: int, kv_len: int, device: torch.device | str | None
) -> Rules:
    """The further rules of a mask whose pairs have the given sizes."""
    checked = check_rules({"q_len": q_len, "kv_len": kv_len, "device": device, **rules})
    if checked.kv_len != kv_len:
        raise key_length_error("mask", kv_len, checked.kv_len)
    if device is not None and torch.empty(0, device=device).device != torch.empty(0, device=checked.device).device:
        raise ValueError(f"mask is on {device} but is needed on {checked.device}. Move it with .to().")
    batches = {"mask": batch, "another rule": checked.batch}
    return checked._replace(batch=common_batch(batches, rules.get("repeat_batch", False)))


def _tensors(mask: Mask) -> list[Tensor]:
    return [tensor for tensor in mask._plan if tensor is not None]


def _flags(mask: Mask) -> list[bool]:
    return [mask._repeat_batch, mask._any_q_len]


_PLAN_KEY = cast(pytree.KeyEntry, pytree.GetAttrKey("plan"))
pytree.register_pytree_node(
    Mask,
    lambda mask: ([_tensors(mask)], _flags(mask)),
    lambda children, flags: Mask._from_plan(next(iter(children)), *flags),
    serialized_type_name="attnmask.Mask",
    flatten_with_keys_fn=lambda mask: ([(_PLAN_KEY, _tensors(mask))], _flags(mask)),
)
torch.serialization.add_safe_globals([Mask])  # a saved exported program holds its example inputs
