"""Plain torch models: `nn.MultiheadAttention`, the `nn.Transformer` layers, and any module that calls SDPA."""

from typing import Any

import torch
from torch import nn

from attnmask.integrations import methods
from attnmask.integrations.methods import Method, unclaimed_modules, wrap
from attnmask.integrations.pytorch import layers, multihead
from attnmask.integrations.pytorch.detection import library_of, methods_that_attend
from attnmask.integrations.redirect import RedirectSdpa, redirected

# What stands in for the `forward` of each of torch's classes. It is given the stock one first.
_FORWARDS: dict[type[nn.Module], Method] = {
    nn.MultiheadAttention: multihead.forward,
    nn.TransformerEncoderLayer: layers.encoder_layer,
    nn.TransformerEncoder: layers.encoder,
    nn.TransformerDecoder: layers.decoder,
}


def switch(model: nn.Module) -> bool:
    # Inside a transformers model, a switched pooling head must not pass for switched attention.
    theirs = {part for x in model.modules() if library_of(*type(x).__mro__) == "transformers" for part in x.modules()}
    found = False
    for module in [module for module in unclaimed_modules(model) if module not in theirs]:
        names = methods_that_attend(module)
        found = found or bool(names) or isinstance(module, nn.MultiheadAttention)
        if isinstance(module, tuple(_FORWARDS)):
            wrap(module, "forward", "pytorch.forward")
            names.discard("forward")
        for name in sorted(names):
            wrap(module, name, "pytorch.calls")
    return found


class _Redirect(RedirectSdpa):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.multi_head_attention_forward:
            return multihead.functional(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


_redirected = redirected(lambda module: _Redirect())


def _change_forward(stock: Method) -> Method:
    """`stock` is torch's own method, or a subclass's or a hook's, in which any SDPA call is served as well."""
    of_a_class = getattr(stock, "__globals__", None) is vars(methods)  # a hook may claim to wrap torch's, too
    for cls, ours in _FORWARDS.items():
        if of_a_class and getattr(stock, "__wrapped__", None) is cls.forward:
            return lambda module, /, *args, **kwargs: ours(stock, module, *args, **kwargs)
    return _redirected(stock)


CHANGES = {"forward": _change_forward, "calls": _redirected}
