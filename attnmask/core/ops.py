"""Registers the attention ops with autograd, functorch and the tracers.

`_fwd` and `_bwd` are opaque. An old-style `Function` sits on `_fwd`'s Autograd key: `register_autograd` costs several
times as much a call, fails under `vmap(grad)` and gives a zero `jvp`, and a bare `Function` loses gradients in export.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnmask.core import flops, passes
from attnmask.core.call import LSE, TENSOR_FIELDS, Call, Needs, Outputs, Saved, new_outputs
from attnmask.core.library import LIBRARY, define_opaque, map_one_by_one, stacked_on_axis_0, tile_rows
from attnmask.core.plan import Plan
from attnmask.core.schema import signature

_CALL = signature(Call)
# Programs that 0.1.0 exported do not give `local`. The dispatcher leaves out a last argument that has its default.
_EXPORTED_CALL = _CALL + "=True"
_SAVED = signature(Saved, residual="Tensor")  # where there is none, it has no columns
_ARGUMENTS = len(Call._fields)
_TENSORS = len(TENSOR_FIELDS)
_DIFFERENTIABLE = len(Needs._fields)
_PLAN_AT = frozenset(map(Call._fields.index, Plan._fields))
_TRAINING_AT = Call._fields.index("training")


def _real_backward(*args: Any) -> list[Tensor]:
    return passes.backward(Call._make(args[:_ARGUMENTS]), Saved._make(args[_ARGUMENTS:-1]), Needs._make(args[-1]))


def _fake_backward(*args: Any) -> list[Tensor]:
    wanted = ((name, x) for name, x, needed in zip(Needs._fields, args, args[-1], strict=False) if needed)
    return [torch.empty_like(x) if name in ("q", "k", "v") else x.new_empty(x.shape) for name, x in wanted]


def _map_as_batch(op: Any, info: Any, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    """A vmap rule: the samples join the batch, unless they share a parameter or a dropout seed."""
    call = Call(*args[:_ARGUMENTS])
    if any(x is not None for x in (call.bias, call.table, call.sinks, call.seed)):
        return map_one_by_one(op, info, dims, args)
    samples, batch = info.batch_size, call.q.shape[1 if dims[0] == 0 else 0]
    shared_plan = all(dims[at] is None for at in _PLAN_AT)

    def joined(at: int, x: Any) -> Any:
        if not isinstance(x, Tensor) or (shared_plan and at in _PLAN_AT):
            return x
        x = x.expand(samples, *x.shape) if dims[at] is None else x.movedim(dims[at], 0)
        return tile_rows(x.transpose(0, 1), batch).transpose(0, 1).flatten(0, 1)

    results = op(*(joined(at, x) for at, x in enumerate(args)))
    return stacked_on_axis_0(type(results)(x.unflatten(0, (samples, batch)) for x in results))


forward_op: Any = define_opaque(
    f"_fwd({_EXPORTED_CALL}) -> (Tensor, Tensor, Tensor)",
    lambda *args: passes.forward(Call(*args)),
    lambda *args: new_outputs(Call(*args)),
    lambda info, dims, *args: _map_as_batch(forward_op, info, dims, args),
)
backward_op: Any = define_opaque(
    f"_bwd({_CALL}, {_SAVED}, bool[] needs) -> Tensor[]",
    _real_backward,
    _fake_backward,
    lambda info, dims, *args: _map_as_batch(backward_op, info, dims, args),
)


class _FirstDerivative(torch.autograd.Function):
    """Makes a second derivative raise, where it would otherwise be silently zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return tuple(backward_op(*args[:-_DIFFERENTIABLE], args[-_DIFFERENTIABLE:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("attnmask has no second derivative: its gradients cannot be differentiated again.")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_stats: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *tensors, out, stats, residual = ctx.saved_tensors
    needs = ctx.needs_input_grad[:_DIFFERENTIABLE]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = None if grad_stats is None else grad_stats[:, :, LSE]
    args = (*tensors, *ctx.options, out, stats, residual, grad_out, grad_lse)
    gradients = iter(_FirstDerivative.apply(*args, *needs) if torch.is_grad_enabled() else backward_op(*args, needs))
    return *[next(gradients) if needed else None for needed in needs], *(None,) * (_ARGUMENTS - _DIFFERENTIABLE)


def _no_forward_mode(ctx: Any, *tangents: Tensor) -> Any:
    raise NotImplementedError("attnmask has no forward-mode derivative (jvp). Use backward mode.")


def _below_autograd(args: Sequence[Any]) -> Outputs:
    with torch._C._AutoDispatchBelowAutograd():
        return forward_op(*args)


class _Attention(torch.autograd.Function):
    backward = staticmethod(_backward)
    jvp = staticmethod(_no_forward_mode)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Outputs:
        results = _below_autograd(args)
        _save(ctx, args, results)
        return results


class _TransformedAttention(torch.autograd.Function):
    """functorch needs the `setup_context` form, whose argument binding is too slow for every call."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *args: forward_op(*args))
    setup_context = staticmethod(_save)
    backward = staticmethod(_backward)
    jvp = staticmethod(_no_forward_mode)


def _is_recorded(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*args[:_DIFFERENTIABLE])


def _with_autograd(args: Sequence[Any], recorded: bool) -> Outputs:
    return _Attention.apply(*args) if recorded or forward_ad._current_level >= 0 else _below_autograd(args)


def _for_training(args: tuple[Any, ...], training: bool) -> tuple[Any, ...]:
    return (*args[:_TRAINING_AT], training, *args[_TRAINING_AT + 1 :])


def _attend(*args: Any) -> tuple[Tensor, Tensor]:
    if torch._C._len_torch_dispatch_stack():
        flops.register()
    if torch._C._are_functorch_transforms_active():  # a mapped tensor does not show that it needs a gradient
        return _TransformedAttention.apply(*_for_training(args, torch.is_grad_enabled()))[:2]
    if recorded := _is_recorded(args):
        args = _for_training(args, True)
    # Only a tracer or a tensor subclass needs to see the trip through the Autograd key, which costs microseconds.
    return (forward_op(*args) if torch._C._has_torch_function(args[:_TENSORS]) else _with_autograd(args, recorded))[:2]


def define_composite(schema: str, implementation: Callable[..., Any]) -> Any:
    """An op that is differentiable through the ops that it calls, under functorch too."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, implementation, "CompositeImplicitAutograd")
    LIBRARY.impl(name, implementation, "FuncTorchDynamicLayerFrontMode")
    return getattr(torch.ops.attnmask, name).default


LIBRARY.impl("_fwd", lambda *args: _with_autograd(Call(*args), _is_recorded(args)), "Autograd")
_attend_op = define_composite(f"_attend({_EXPORTED_CALL}) -> (Tensor, Tensor)", lambda *args: _attend(*Call(*args)))


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """`out` and `stats`, differentiably. Dynamo is given an op, so that it does not look inside."""
    return _attend_op(*call) if torch.compiler.is_dynamo_compiling() else _attend(*call)
