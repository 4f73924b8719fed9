"""A workload's tensors on a device, and the trials that a contender's `Attend` makes of them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attnmask import RelativeBias, reference
from attnmask.bench.trial import DTYPES, Context, Trial, Unsupported, Work
from attnmask.bench.truth import Truth

if TYPE_CHECKING:
    from attnmask.bench.workloads import Workload

# Elements above which a dense mask or bias is not built.
_MOST_DENSE = {"cuda": 1.2e9, "cpu": 3e8}
# Relative errors. fp32's lies below TF32's 3e-4; dropout's is of statistics, not of elements.
_TOLERANCE = {"bf16": 2e-2, "fp16": 2e-2, "fp32": 1e-4, "dropout": 5e-2}


class Inputs(NamedTuple):
    """q, k and v are `[B, H, L, D]` views of token-major memory. `bias` is 4D, or a relative bias's table."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None


@dataclass
class Attend:
    """A contender, ready to run: whatever it can prepare before the clock starts is prepared."""

    call: Callable[..., Tensor]  # takes `Inputs`' fields
    context: Context = contextlib.nullcontext
    build_mask: Callable[[], Any] | None = None
    mask_bytes: int = 0  # what `build_mask` has to read, if that is enough to bound its time
    tokens: Tensor | None = None  # the contender runs on these tokens, in which a shared prompt is repeated
    has_backward: bool = True


class Problem:
    def __init__(self, w: "Workload", device: torch.device) -> None:
        self.workload, self.device, self.dtype = w, device, DTYPES[w.dtype]
        self.tolerance = _TOLERANCE["dropout" if w.dropout_p else w.dtype]
        rules = w.mask(w.batch, w.q_len, w.kv_len) | ({"window": (w.window - 1, 0)} if w.window else {})
        self.rules: dict[str, Any] = {
            name: x.to(device) if isinstance(x, Tensor) else x for name, x in rules.items() if x is not False
        }
        sizes = (w.q_len, w.heads), (w.kv_len, w.kv_heads), (w.kv_len, w.kv_heads)
        q, k, v = (self._random(w.batch, length, heads, w.dim).transpose(1, 2) for length, heads in sizes)
        bias = self._random_bias()
        self.relative = bias if isinstance(bias, RelativeBias) else None
        self.learns_bias = w.bias in ("dense", "t5", "window")
        sinks = self._random(w.heads) if w.sinks else None
        self.inputs = Inputs(q, k, v, bias.table if isinstance(bias, RelativeBias) else bias, sinks)
        self.truth = Truth(self)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def _random_bias(self) -> Tensor | RelativeBias | None:
        w = self.workload
        match w.bias:
            case "dense":
                self.require_room(w.heads)
                return self._random(1, w.heads, w.q_len, w.kv_len)
            case "keys":
                return self._random(w.batch, 1, 1, w.kv_len)
            case "t5":
                return RelativeBias.t5(self._random(32, w.heads), w.q_len, w.kv_len)
            case "alibi":
                return RelativeBias.alibi(w.heads, w.q_len, w.kv_len, device=self.device)
            case "window":
                side = math.isqrt(w.kv_len)
                return RelativeBias.window(self._random(w.heads, (2 * side - 1) ** 2).float(), (side, side))
        return None

    def require_room(self, planes: int, most: float | None = None) -> None:
        if planes * self.workload.q_len * self.workload.kv_len > (most or _MOST_DENSE[self.device.type]):
            raise Unsupported("quadratic memory")

    @functools.cached_property
    def dense(self) -> Tensor:
        """Bool `[B|1, 1, Lq, Lk]`."""
        self.require_room(self.workload.batch)
        return reference.allowed(self.workload.q_len, self.workload.kv_len, self.device, **self.rules).contiguous()

    def wrap_bias(self, bias: Tensor | None) -> Tensor | RelativeBias | None:
        """`Inputs.bias` as `attnmask.attention` takes it."""
        if self.relative is None or bias is None:
            return bias
        return RelativeBias(bias, self.relative.q_index, self.relative.k_index)

    def dense_bias(self, bias: Tensor | None) -> Tensor | None:
        """`Inputs.bias` as a 4D tensor."""
        wrapped = self.wrap_bias(bias)
        return wrapped.to_dense() if isinstance(wrapped, RelativeBias) else wrapped

    def leaves(self, inputs: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
        """The inputs for training, and by name those of them that get a gradient."""
        given = {name: x for name, x in inputs._asdict().items() if x is not None}
        learned = {name: x.detach().requires_grad_() for name, x in given.items() if name != "bias" or self.learns_bias}
        return inputs._replace(**learned), learned

    def trial(self, attend: Attend, phase: str) -> Trial:
        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with attend.context(), _deterministic() if self.workload.deterministic else contextlib.nullcontext():
                yield

        if phase == "mask":
            if attend.build_mask is None:
                raise Unsupported("no mask to build")
            # The forward check, which comes first, has vouched for the mask.
            return Trial(
                attend.build_mask, lambda: None, work=[Work(0, attend.mask_bytes)] if attend.mask_bytes else ()
            )
        inputs, grad, copies = self.inputs, self.truth.grad, _Copies(attend.tokens)
        inputs = inputs._replace(**{name: copies.spread(getattr(inputs, name)) for name in "qkv"})
        if phase == "forward":
            forward = functools.partial(attend.call, *inputs)
            error = self.truth.output_error
            return Trial(forward, lambda: error(copies.summed(copies.share(forward()))), context, self.truth.work[:1])
        if not attend.has_backward:
            raise Unsupported("no backward pass")
        (inputs, learned), grad = self.leaves(inputs), copies.share(copies.spread(grad))
        leaves = list(learned.values())

        def train() -> tuple[Tensor, ...]:
            return torch.autograd.grad(attend.call(*inputs), leaves, grad)

        def check() -> float:
            found = zip(learned, train(), strict=True)
            return self.truth.gradient_error({name: copies.summed(x) if name in "qkv" else x for name, x in found})

        return Trial(train, check, context, self.truth.work)


class _Copies(NamedTuple):
    """Moves `[B, H, L, D]` tensors between a batch and its unshared form, off the clock."""

    tokens: Tensor | None

    def spread(self, x: Tensor) -> Tensor:
        return x if self.tokens is None else x.transpose(1, 2).index_select(1, self.tokens).transpose(1, 2)

    def share(self, x: Tensor) -> Tensor:
        return x if self.tokens is None else x / self.tokens.bincount()[self.tokens, None]

    def summed(self, x: Tensor) -> Tensor:
        if self.tokens is None:
            return x
        total = x.new_zeros((*x.shape[:2], int(self.tokens.max()) + 1, x.shape[3]), dtype=torch.float32)
        return total.index_add_(2, self.tokens, x.float())


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
