"""`attention`, as a Python function and as `torch.ops.attnmask.attention`."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from attnmask.bias import RelativeBias
from attnmask.core import dispatch, ops
from attnmask.core.call import LSE, Call
from attnmask.core.checks import Bias, check_bias, check_options, check_qkv, check_sinks
from attnmask.core.plan import check_plan
from attnmask.mask import Mask
from attnmask.mask.rules import check_rules

_NO_PLAN = (None, None, None, None, None)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = None, *, return_lse: Literal[False] = False, **kw: Any
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = None, *, return_lse: Literal[True], **kw: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = None, *, return_lse: bool, **kw: Any
) -> Any: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    bias: Bias = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0,  # with `dynamic=True`, a float default would make Dynamo trace twice
    return_lse: bool = False,
    backend: str | None = None,
    **rules: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Masked attention. The order is scale, softcap, bias, mask, softmax, dropout.

    Args:
        q: `[B, Hq, Lq, D]`, with any strides.
        k: `[B, Hkv, Lk, D]`. `Hq` is any multiple of `Hkv`.
        v: `[B, Hkv, Lk, Dv]`.
        mask: A `Mask`, or a 4D bool tensor that is True where a query sees a key.
        bias: A 4D tensor that broadcasts to `[B, Hq, Lq, Lk]`, a `RelativeBias`, or a tuple with one of each.
        scale: Multiplies `q . k`; `D ** -0.5` by default.
        softcap: Replaces a score `s` by `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`, one more logit in each head's softmax, with no value.
        dropout_p: The share of weights to drop, following torch's generator.
        return_lse: Also return the log of each softmax's denominator, `[B, Hq, Lq]`, which is differentiable.
        backend: "cuda", "triton" or "torch". By default, the best that can serve the call.
        **rules: `Mask`'s keywords, to plan a mask for this call alone.

    Returns:
        `[B, Hq, Lq, Dv]` in q's memory order. A query that sees nothing gives zeros, and an LSE of `-inf`.
    """
    call = _checked_call(q, k, v, mask, bias, scale, softcap, sinks, dropout_p, backend, rules)
    if hasattr(q, "device_mesh"):
        from attnmask.distributed.dtensor import attend_sharded

        out, stats = attend_sharded(call)
    else:
        out, stats = ops.attend(call)
    return (out, stats[:, :, LSE].clone()) if return_lse else out


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    bias: Bias = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: str | None = None,
    **rules: Any,
) -> dict[str, dispatch.Choice]:
    """Which backend `attention` would run for the "forward" and "backward" pass of these arguments, and why."""
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        call = _checked_call(q, k, v, mask, bias, scale, softcap, sinks, dropout_p, backend, rules)
    return {"forward": dispatch.choose(call, backward=False), "backward": dispatch.choose(call, backward=True)}


def _checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None,
    bias: Bias,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
    backend: str | None,
    rules: dict[str, Any],
) -> Call:
    q, k, v = check_qkv(q, k, v)
    if scale is not None or softcap is not None or dropout_p != 0:
        check_options(scale, softcap, dropout_p)
    if backend is not None and backend not in dispatch.BACKENDS:
        raise ValueError(f"backend must be one of {dispatch.BACKENDS} or None, got {backend!r}.")
    if sinks is not None:
        check_sinks(sinks, q)
    dense, relative = (None, None) if bias is None else check_bias(bias, q, k)
    table, q_index, k_index = (None,) * 3 if relative is None else (relative.table, relative.q_index, relative.k_index)
    if rules or not isinstance(mask, Mask):
        mask = _as_mask(mask, rules, q, k)
    plan: tuple[Any, Any, Any, Any, Any] = _NO_PLAN if mask is None else mask._plan_for(q, k)
    # Drawn outside the op, which is then a pure function that checkpointing and CUDA graphs can replay.
    seed = torch.randint(2**62, (), device=q.device) if dropout_p > 0 else None
    return Call(q, k, v, dense, table, sinks, q_index, k_index, seed, *plan, scale, softcap, dropout_p, backend)


def _as_mask(mask: Mask | Tensor | None, rules: dict[str, Any], q: Tensor, k: Tensor) -> Mask | None:
    for name in rules:
        if name not in _RULE_NAMES:
            raise TypeError(f"attention() has no argument {name!r}. A mask's rules are {', '.join(_RULE_NAMES)}.")
    rules = {name: rule for name, rule in rules.items() if _is_given(name, rule)}
    if isinstance(mask, Mask):
        if rules:
            raise ValueError(f"A Mask is already planned, so {', '.join(rules)} cannot be added. Pass them to Mask().")
        return mask
    sized = {"q_len": q.shape[2], "kv_len": k.shape[2], "device": q.device, **rules}
    if mask is None:
        return Mask(**sized) if rules else None
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a Mask or a bool tensor, got {type(mask).__name__}.")
    return Mask.from_dense(mask, **sized)


def _is_given(name: str, rule: Any) -> bool:
    return rule is not None and not (name in ("causal", "repeat_batch") and rule is False)


_RULE_NAMES = tuple(check_rules.__kwdefaults__ or ())


def _attention_op(
    return_lse: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    plan: list[Tensor] | None = None,
    q_offsets: Tensor | None = None,
    relative_bias: list[Tensor] | None = None,
    **options: Any,
) -> Any:
    """Turns the schema's stand-ins for a `Mask`, a `RelativeBias` and a tensor offset back into those."""
    planned = None
    if plan is not None:
        if mask is not None:
            raise ValueError("mask and plan exclude each other. Join the rules in one Mask and pass its plan.")
        check_plan(plan)
        planned = Mask._from_plan(plan, options.pop("repeat_batch", False))
    if q_offsets is not None:
        if options.get("q_offset") is not None:
            raise ValueError("q_offset and q_offsets exclude each other: pass the int or the tensor.")
        options["q_offset"] = q_offsets
    if relative_bias is not None:
        if len(relative_bias) != 3:
            raise ValueError(f"relative_bias must be [table, q_index, k_index], got {len(relative_bias)} tensors.")
        options["bias"] = (RelativeBias(*relative_bias), options.get("bias"))
    return attention(q, k, v, mask if planned is None else planned, return_lse=return_lse, **options)


_OP_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask=None, *, Tensor[]? plan=None, Tensor? segment_ids=None, "
    "int? pad_id=None, Tensor? q_segment_ids=None, Tensor? key_mask=None, Tensor? kv_lengths=None, bool causal=False, "
    "Tensor? block_starts=None, SymInt?[]? window=None, SymInt? q_offset=None, Tensor? q_offsets=None, "
    "Tensor? branch_ids=None, bool repeat_batch=False, Tensor? bias=None, Tensor[]? relative_bias=None, "
    "float? scale=None, float? softcap=None, Tensor? sinks=None, float dropout_p=0.0, str? backend=None"
)
ops.define_composite(f"attention({_OP_ARGUMENTS}) -> Tensor", lambda *a, **kw: _attention_op(False, *a, **kw))
ops.define_composite(
    f"attention_with_lse({_OP_ARGUMENTS}) -> (Tensor, Tensor)", lambda *a, **kw: _attention_op(True, *a, **kw)
)
