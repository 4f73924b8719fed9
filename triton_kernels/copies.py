"""Decides which operands a pass reads from a copy, and launches the kernels of copy_kernels.py."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from attnmask.core.call import Call
from attnmask.triton_kernels import copy_kernels as kernels
from attnmask.triton_kernels.arguments import Pointers, pieces
from attnmask.triton_kernels.launch import VECTOR_BYTES, Launch, Strides
from attnmask.triton_kernels.products import piece_pitch
from attnmask.triton_kernels.tiles import is_sliced

# Splitting fp32 ahead moves five times the bytes of one read. It pays once both sides have this many rows.
_SPLIT_AHEAD_ROWS, _SCALE_AHEAD_ROWS = 512, 64
_SCALE_SLOT = 16  # elements, so that rows still start on a sector
# An unaligned bias loads an element at a time. A padded copy pays if this many batch rows or heads share it.
_PADDED_BIAS_USES = 4


def _pair_launch(
    kernel: Any, shape: torch.Size, strides: list[Any], dims: list[int], count: int, **sums: int
) -> Launch:
    rows = min(64, 2048 // next_power_of_2(max(dims)))
    layout = kernels.PairLayout(shape[0], shape[1], shape[2], *strides)._replace(**sums)  # type: ignore[arg-type]
    return Launch(kernel, shape[0] * shape[1] * cdiv(shape[2], rows), layout, kernels.PairConfig(rows, count, *dims))


def _token_major(batch: int, heads: int, length: int, width: int) -> Strides:
    """Of a new 16-bit tensor. A tile's offsets are then constants, which take no registers."""
    strides = Strides.of_scratch((batch, length, heads, width), element_bytes=2)
    row = width // strides.unit.value
    return strides._replace(head=constexpr(row), token=constexpr(heads * row))


class Copies:
    """The copies of one pass: fp32 operands as 16-bit pieces, and a padded bias."""

    def __init__(self, call: Call, at: Pointers) -> None:
        self.strides: dict[str, Strides] = {} if at.grad_out is None else {"grad_out": Strides.of(at.grad_out)}
        self._launches: list[tuple[Launch, dict[str, tuple[int, ...]], torch.dtype]] = []
        q_rows, kv_len = call.q.shape[2] * call.q.shape[1] // call.k.shape[1], call.k.shape[2]
        least_rows = _SCALE_AHEAD_ROWS if is_sliced(call) else _SPLIT_AHEAD_ROWS
        if pieces(call) > 1 and min(q_rows, kv_len) >= least_rows:
            self._split(call, at, ("k", "v"))
            if at.grad_out is not None:
                self._split(call, at, ("q", "grad_out"))
            elif is_sliced(call):
                self._split(call, at, ("q",))
        if call.bias is not None and Strides.of(call.bias).unit.value == 1 and min(call.bias.shape[2:]) > 64:
            uses = call.q.shape[0] * call.q.shape[1] // (call.bias.shape[0] * call.bias.shape[1])
            if uses >= _PADDED_BIAS_USES and call.bias.stride(2) != 0:
                self._pad(call.bias)

    def _split(self, call: Call, at: Pointers, names: tuple[str, ...]) -> None:
        shapes, dims, scaled = {}, [], is_sliced(call)
        strides: list[Strides] = []
        for name in names:
            x = getattr(at, name)
            pitch = piece_pitch(x.shape[3])
            shapes[name] = (*x.shape[:3], 2 * pitch + _SCALE_SLOT if scaled else pieces(call) * pitch)
            self.strides[name] = _token_major(*shapes[name])
            strides += Strides.of(x), self.strides[name]
            dims.append(x.shape[3])
        launch = _pair_launch(kernels.attnmask_split_fp32, x.shape, strides, dims, pieces(call))
        self._launches.append((launch, shapes, torch.float16 if scaled else torch.bfloat16))

    def _pad(self, bias: Tensor) -> None:
        batch, heads, q_len, kv_len = bias.shape
        unit = VECTOR_BYTES // bias.element_size()
        shape = batch, heads, q_len, cdiv(kv_len, unit) * unit
        self.strides["bias"] = Strides.of_scratch(shape, bias.element_size())
        layout = kernels.PairLayout(batch, heads, q_len, Strides.of(bias), self.strides["bias"], columns=kv_len)
        programs = batch * heads * cdiv(q_len, kernels.PAD_ROWS.value) * cdiv(kv_len, kernels.PAD_COLUMNS.value)
        self._launches.append((Launch(kernels.attnmask_pad_bias, programs, layout, 0), {"bias": shape}, bias.dtype))

    def made(self, at: Pointers) -> Pointers:
        for launch, shapes, dtype in self._launches:
            copies = {name: at.out.new_empty(shape, dtype=dtype) for name, shape in shapes.items()}
            launch(kernels.Pair(*(x for name in copies for x in (getattr(at, name), copies[name]))), at.out.device)
            at = at._replace(**copies)
        return at


class Partials:
    """fp32 buffers for one or two gradients that several programs contribute to, and the launch that sums them."""

    def __init__(self, totals: dict[str, Tensor], splits: int, groups: int) -> None:
        self.shapes = {name: (splits * x.shape[0], groups * x.shape[1], *x.shape[2:]) for name, x in totals.items()}
        self.strides = {name: Strides.of_scratch(shape) for name, shape in self.shapes.items()}
        strides = [each for name, x in totals.items() for each in (self.strides[name], Strides.of(x))]
        shape, dims = next(iter(totals.values())).shape, [x.shape[3] for x in totals.values()]
        self._launch = _pair_launch(kernels.attnmask_bwd_reduce, shape, strides, dims, 1, splits=splits, groups=groups)

    def add_up(self, parts: dict[str, Tensor], totals: dict[str, Tensor], device: torch.device) -> None:
        self._launch(kernels.Pair(*(x for name in self.shapes for x in (parts[name], totals[name]))), device)
