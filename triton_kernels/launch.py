"""Launches a kernel `(at, layout, config)`: its pointers, its run-time numbers and its compile-time ones.

Triton's own launch path binds every argument on each call, and compiles anew when an integer becomes 1 or a multiple
of 16. Here a kernel is compiled for stand-in values that it cannot specialise on, and then launched directly,
unless this Triton's private launcher takes other arguments than those that we know.
"""

import functools
import threading
from typing import Annotated, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnmask.core import gpu

INTERPRETED = bool(triton.knobs.runtime.interpret)
VECTOR_BYTES = 16

Int64 = Annotated[int, "passed as 64 bits"]


class Strides(NamedTuple):
    """The first three count units of `unit` elements, which tells the compiler how wide a load may be.

    In a kernel, pass these on but never assign them: an assignment turns the constants into run-time values.
    """

    batch: Int64
    head: Int64
    token: Int64
    column: Int64  # or the constant 1
    unit: tl.constexpr
    wide: tl.constexpr  # whether an offset within one batch row may need 64 bits

    @classmethod
    def of(cls, x: Tensor) -> "Strides":
        return cls._from(x.shape, x.stride(), x.element_size(), x.data_ptr())

    @classmethod
    def of_scratch(cls, shape: tuple[int, ...], element_bytes: int = 4) -> "Strides":
        """Of a new, contiguous tensor."""
        return cls._from(shape, (shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1), element_bytes, 0)

    @classmethod
    def _from(cls, shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int, address: int) -> "Strides":
        *outer, column = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        unit = VECTOR_BYTES // element_bytes
        if element_bytes == 1 and shape[3] % unit:  # the residual of a head of 72 loads as 8 bytes beside its 16
            unit //= 2
        if column != 1 or address % VECTOR_BYTES or any(n % unit for n in (*outer, shape[3])):
            unit = 1
        batch, head, token = (stride // unit for stride in outer)
        wide = shape[1] * outer[1] + shape[2] * outer[2] + shape[3] * column >= 2**31
        return cls(batch, head, token, tl.constexpr(1) if column == 1 else column, *map(tl.constexpr, (unit, wide)))


class _Watched:
    """Stands in for a compiled kernel in its public launch, and notes what that hands to its private launcher."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._given: tuple[Any, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def run(self, *given: Any, **named: Any) -> None:
        self._given = () if named else given
        self._kernel.run(*given, **named)

    def handles(self, before: tuple[Any, ...], after: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """What goes between those two, with no launch metadata and no hooks. None if they are not as we know them."""
        handles = tuple(getattr(self._kernel, name, None) for name in ("function", "packed_metadata"))
        hooks = tuple(getattr(triton.knobs.runtime, f"launch_{name}_hook", None) for name in ("enter", "exit"))
        start, metadata_at = (*before, *handles), len(before) + len(handles)
        known = self._given[:metadata_at] == start and self._given[metadata_at + 1 :] == (*hooks, *after)
        return (*handles, None, None, None) if known else None


_loading = threading.Lock()


class Launch:
    """One kernel with everything fixed but the addresses. Their dtypes, and which are None, must not change."""

    def __init__(
        self,
        kernel: Any,
        programs: int,
        layout: Any,
        config: Any,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
    ) -> None:
        self.kernel, self.grid, self.layout, self.config = kernel, (programs, 1, 1), layout, config
        self.warps, self.stages, self.registers = warps, stages, registers
        self._direct: tuple[Any, ...] | None = None
        self._compiled: Any = None  # its binary stays loaded for as long as this lives

    def __call__(self, at: Any, device: torch.device) -> None:
        if INTERPRETED:
            self.kernel[self.grid](at, self.layout, self.config)
        elif device.index != gpu.driver.current_index():
            with gpu.driver.selecting(device):
                self(at, device)
        elif self._direct is None:
            self._launch_publicly(at, device)
        else:
            run, handles, current_stream = self._direct
            addresses = tuple([None if x is None else x.data_ptr() for x in at])
            run(*self.grid, current_stream(device.index), *handles, addresses, self.layout, self.config)

    def _launch_publicly(self, at: Any, device: torch.device) -> None:
        """The first launch, which shows whether this Triton calls its launcher as the direct path would."""
        arguments = at, self.layout, self.config
        with _loading:  # Triton shows a kernel as loaded before it has its function
            if self._compiled is None:
                self._compiled = self.compile(at, gpu.gpu_of(device).shared_bytes)
            watched = _Watched(self._compiled)
            launch = type(self._compiled).__getitem__(watched, self.grid)
        launch(*arguments)
        current_stream = triton.runtime.driver.active.get_current_stream
        if (handles := watched.handles((*self.grid, current_stream(device.index)), arguments)) is not None:
            self._direct = self._compiled.run, handles, current_stream

    def compile(self, at: Any, shared_bytes: int) -> Any:
        """With as many of the wanted pipeline stages as fit: a bias or a dense mask adds to each."""
        pointers = at._make(self._stand_in_pointer(name, x) for name, x in at._asdict().items())
        # Triton 3.6 does not treat a constant tuple's fields as constants by itself.
        config = self.config._make(map(tl.constexpr, self.config)) if hasattr(self.config, "_make") else self.config
        arguments = pointers, _stand_in(self.layout), config
        for stages in range(self.stages, 0, -1):
            options = {
                "num_warps": self.warps,
                "num_stages": stages,
                "maxnreg": self.registers,
                "enable_fp_fusion": True,
                "sanitize_overflow": False,  # the hashes wrap on purpose, under TRITON_DEBUG too
            }
            compiled = self.kernel.warmup(*arguments, grid=self.grid, **options)
            if compiled.metadata.shared <= shared_bytes:
                break
        return compiled

    def _stand_in_pointer(self, name: str, x: Tensor | None) -> Tensor | None:
        """Aligned only where the layout's strides of the same name say so, and for the kernels' own scratch."""
        strides = getattr(self.layout, name, None)
        aligned = name == "records" or (isinstance(strides, Strides) and strides.unit.value > 1)
        return None if x is None else _pointer_to(x.dtype, aligned)


@functools.cache
def _pointer_to(dtype: torch.dtype, aligned: bool) -> Tensor:
    return torch.empty(2, dtype=dtype, device="cpu")[0 if aligned else 1]


def _stand_in(value: Any, annotation: Any = None) -> Any:
    if hasattr(value, "_fields"):
        return value._make(map(_stand_in, value, type(value).__annotations__.values()))
    if isinstance(value, int):
        return 2**40 + 3 if annotation == Int64 else 3
    return value


_prepared: dict[Any, Any] = {}
_MOST_PREPARED = 4096
gpu.on_change.append(_prepared.clear)


def prepared(prepare: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], *arguments: Any) -> Any:
    """`prepare(*arguments)`, reused while the options and the tensors' shapes, strides and alignment repeat."""
    key = (
        prepare.__code__,
        options,
        *[None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % VECTOR_BYTES) for x in tensors],
    )
    result = _prepared.get(key)
    if result is None:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        result = _prepared[key] = prepare(*arguments)
    return result
