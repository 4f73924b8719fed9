"""Sends the SDPA calls that a module makes to attnmask."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnmask.functional import attention
from attnmask.integrations.methods import Change, Method
from attnmask.sdpa import scaled_dot_product_attention

Context = Callable[[Any], AbstractContextManager[Any]]


def redirected(context: Context) -> Change:
    """Runs each call of a method, and so its recomputation by a checkpoint, in `context(module)`."""

    def change(stock: Method) -> Method:
        def in_context(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with context(module):
                return stock(module, *args, **kwargs)

        def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                # Inside a checkpoint Dynamo refuses to enter a mode, as a side effect, though it is left again at once.
                allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
                return allowing(in_context, module, args, kwargs)
            return in_context(module, args, kwargs)

        return method

    return change


def plain_redirect(module: Any) -> "RedirectSdpa":
    return RedirectSdpa()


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
    key_bias = isinstance(attn_mask, Tensor) and attn_mask.is_floating_point() and attn_mask.shape[2:-1] == (1,)
    if key_bias and not is_causal and query.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]:
        # Models pad with -10000, which is a bias: planning it in each layer would find nothing to skip.
        return attention(query, key, value, bias=attn_mask, scale=scale, dropout_p=dropout_p)
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


CHANGES = {"sdpa": redirected(plain_redirect)}
