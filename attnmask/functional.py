"""`attention`, as a Python function and as `torch.ops.attnmask.attention`."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnmask.bias import Bias, RelativeBias, check_bias
from attnmask.core import dispatch, ops, schema
from attnmask.core.call import LSE, Call
from attnmask.core.checks import check_options, check_qkv, check_sinks
from attnmask.core.default_backend import check_backend, default_to_keep
from attnmask.mask import Mask, plan_for_call
from attnmask.mask.keywords import MaskKeywords, RuleKeywords, lists_rules

_AnyMask = Mask | Tensor | None


class _Keywords(MaskKeywords, total=False):
    bias: Bias
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    dropout_p: float
    backend: str | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: _AnyMask = None,
    *,
    return_lse: Literal[False] = False,
    **kw: Unpack[_Keywords],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: _AnyMask = None, *, return_lse: Literal[True], **kw: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: _AnyMask = None, *, return_lse: bool, **kw: Unpack[_Keywords]
) -> Any: ...
@lists_rules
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
    **rules: Unpack[MaskKeywords],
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
        dropout_p: The fraction of weights to drop, following torch's generator.
        return_lse: Also return the log of each softmax's denominator, `[B, Hq, Lq]`, which is differentiable.
        backend: "cuda", "triton" or "torch". By default, the best that can serve the call.
        **rules: `Mask`'s keywords, which plan a mask for this call alone.

    Returns:
        `[B, Hq, Lq, Dv]` in q's memory order. A query that sees nothing gives zeros, and an LSE of `-inf`.
    """
    call = checked_call("attention", q, k, v, mask, bias, scale, softcap, sinks, dropout_p, backend, rules)
    if hasattr(q, "device_mesh"):
        from attnmask.core.dtensor import attend_sharded

        out, stats = attend_sharded(call)
    else:
        out, stats = ops.attend(call)
    return (out, stats[:, :, LSE].clone()) if return_lse else out


@lists_rules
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
    **rules: Unpack[MaskKeywords],
) -> dict[str, dispatch.Choice]:
    """Which backend `attention` would run for the "forward" and "backward" pass of these arguments, and why."""
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        call = checked_call("explain", q, k, v, mask, bias, scale, softcap, sinks, dropout_p, backend, rules)
    return {"forward": dispatch.choose(call, backward=False), "backward": dispatch.choose(call, backward=True)}


def checked_call(
    caller: str,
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
    rules: Mapping[str, Any],
) -> Call:
    """Checks and plans the arguments of the public function named `caller`."""
    q, k, v = check_qkv(q, k, v)
    if scale is not None or softcap is not None or dropout_p != 0:
        check_options(scale, softcap, dropout_p)
    backend = default_to_keep(q) if backend is None else check_backend(backend)
    if sinks is not None:
        check_sinks(sinks, q)
    dense, relative = (None, None) if bias is None else check_bias(bias, q, k)
    table, q_index, k_index = (None,) * 3 if relative is None else (relative.table, relative.q_index, relative.k_index)
    plan, local = plan_for_call(caller, mask, rules, q, k)
    # Drawn outside the op, which is then a pure function that checkpointing and CUDA graphs can replay.
    seed = torch.randint(2**62, (), device=q.device) if dropout_p > 0 else None
    # By position, in this one place: keywords would add a tenth to a call's host time.
    return Call(
        q, k, v, dense, table, sinks, q_index, k_index, seed, *plan, scale, softcap, dropout_p, backend, False, local
    )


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
        planned = Mask.from_plan(plan, options.pop("repeat_batch", False))
    if q_offsets is not None:
        if options.get("q_offset") is not None:
            raise ValueError("q_offset and q_offsets exclude each other: pass the int or the tensor.")
        options["q_offset"] = q_offsets
    if relative_bias is not None:
        if len(relative_bias) != 3:
            raise ValueError(f"relative_bias must be [table, q_index, k_index], got {len(relative_bias)} tensors.")
        options["bias"] = (RelativeBias(*relative_bias), options.get("bias"))
    return attention(q, k, v, mask if planned is None else planned, return_lse=return_lse, **options)


_OP_RULES = ", ".join(
    f"{argument}={False if argument.startswith('bool') else None}"
    for argument in schema.arguments(RuleKeywords, pad_id="int?")
)
_OP_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor? mask=None, *, Tensor[]? plan=None, {_OP_RULES}, Tensor? bias=None, "
    "Tensor[]? relative_bias=None, float? scale=None, float? softcap=None, Tensor? sinks=None, float dropout_p=0.0, "
    "str? backend=None"
)
ops.define_composite(f"attention({_OP_ARGUMENTS}) -> Tensor", lambda *a, **kw: _attention_op(False, *a, **kw))
ops.define_composite(
    f"attention_with_lse({_OP_ARGUMENTS}) -> (Tensor, Tensor)", lambda *a, **kw: _attention_op(True, *a, **kw)
)
