"""Changes one method of one module, in a way that follows it through `copy.deepcopy` and pickling."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnmask.functional import attention
from attnmask.integrations import Undo
from attnmask.sdpa import scaled_dot_product_attention

_REPLICATE = "_replicate_for_data_parallel"


class _Method:
    """Offloading and caching hooks wrap the method that they find, so one that is undone may still be called."""

    call: Callable[..., Any]

    def __init__(self, module: nn.Module, name: str, change: Callable[..., Any]) -> None:
        self.module, self.name, self.change = module, name, change
        self.hooked = vars(module).get(name)
        self.stock = partial(getattr(type(module), name), module) if self.hooked is None else self.hooked
        self.active = True
        # A bound method: Dynamo guards on any other callable's identity, and would compile each repeated block anew.
        vars(module)[name] = self.call
        vars(module)[_REPLICATE] = partial(_replicate, module)

    def undo(self) -> None:
        self.active = False
        vars(self.module).pop(_REPLICATE, None)
        if vars(self.module).get(self.name) == self.call:
            del vars(self.module)[self.name]
            if self.hooked is not None:
                vars(self.module)[self.name] = self.hooked


class _Replaced(_Method):
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.change(self.module, *args, **kwargs) if self.active else self.stock(*args, **kwargs)


class _Redirected(_Method):
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self.stock(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            # Inside a checkpoint Dynamo refuses to enter a mode, as a side effect, though it is left again at once.
            allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
            return allowing(_run_in_context, self, args, kwargs)
        return _run_in_context(self, args, kwargs)


def _run_in_context(method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with method.change(method.module):
        return method.stock(*args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes as they are, which would leave each replica running the original."""
    replica = getattr(type(module), _REPLICATE)(module)
    for name, entry in vars(module).items():
        if isinstance(entry, MethodType) and isinstance(method := entry.__self__, _Method):
            del vars(replica)[name]
            type(method)(replica, name, method.change)
    return replica


def replace(module: nn.Module, name: str, function: Callable[..., Any]) -> Undo:
    """Makes `module.name(...)` call `function(module, ...)`."""
    if name in vars(module):
        raise ValueError(
            f"The {name} of this {type(module).__name__} is wrapped by a hook, which attnmask would bypass. "
            "Call enable() before offloading the model or adding such hooks."
        )
    return _Replaced(module, name, function).undo


def _plain_redirect(module: nn.Module) -> "RedirectSdpa":
    return RedirectSdpa()


def redirect_sdpa(module: nn.Module, context: Callable[[Any], AbstractContextManager[Any]] = _plain_redirect) -> Undo:
    """Runs each forward pass of the module, and so its recomputation by a checkpoint, in `context(module)`."""
    return _Redirected(module, "forward", context).undo


def uses(function: Callable[..., Any], name: str) -> bool:
    """Whether a function's code, or that of one defined inside it, reads a global or an attribute of this name."""
    pending = [getattr(inspect.unwrap(function), "__code__", None)]
    while pending:
        code = pending.pop()
        if name in getattr(code, "co_names", ()):
            return True
        pending.extend(getattr(code, "co_consts", ()))
    return False


class RedirectSdpa(TorchFunctionMode):
    """Sends this thread's calls of torch's SDPA to attnmask. `scale` stands in where a call gives none."""

    def __init__(self, scale: float | None = None) -> None:
        super().__init__()
        self.scale = scale

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            return _sdpa(*args, **{"scale": self.scale, **(kwargs or {})})
        if func is Tensor.unflatten:  # under a mode, the Dynamo of torch 2.11 cannot trace the method
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    key_bias = attn_mask is not None and attn_mask.is_floating_point() and attn_mask.shape[2:-1] == (1,)
    if key_bias and not is_causal and query.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]:
        # Models pad with -10000, which is a bias: planning it in each layer would find nothing to skip.
        return attention(query, key, value, bias=attn_mask, scale=scale, dropout_p=dropout_p)
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
