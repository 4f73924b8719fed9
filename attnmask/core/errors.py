"""Error messages that more than one check gives."""

import torch
from torch import Tensor


def require(holds: Tensor, message: str) -> None:
    """Checks values without stalling the host: where it cannot read them, this is a device-side assertion."""
    while not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(holds):
        holds = torch._C._functorch.get_unwrapped(holds)  # the assertion has no rule for vmap
    try:
        torch._assert_async(holds.all(), message)
    except RuntimeError as error:
        if message not in str(error):
            raise
        raise ValueError(message) from None


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")


def require_4d(name: str, tensor: Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.dim() != 4:
        fixes = {
            2: f"Use {name}[:, None, None] for [batch, keys], or {name}[None, None] for [queries, keys].",
            3: f"Use {name}[:, None] for [batch, queries, keys], or {name}[None] for [heads, queries, keys].",
        }
        raise ValueError(
            f"{name} must be 4D, [batch, heads, queries, keys], got shape {list(tensor.shape)}. "
            + fixes.get(tensor.dim(), "Give each broadcast axis a size of 1.")
        )


def key_length_error(name: str, covered: int, kv_len: int) -> ValueError:
    cause = (
        "A mask must cover cached tokens too, not only the new ones."
        if covered < kv_len
        else "Build it for the true length: no length needs padding or rounding up."
    )
    return ValueError(f"{name} covers {covered} keys but there are {kv_len}. {cause}")
