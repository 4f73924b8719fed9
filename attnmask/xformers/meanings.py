"""What each of xformers' bias classes means. They are known by name, so that xformers' own objects serve too."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Meaning(NamedTuple):
    """A window around each query's position, within each block if the bias has blocks. Causal is `right=0`."""

    left: int | None = None
    right: int | None = None
    top_left: bool = False  # whether the first query is at the first key; otherwise the last is at the last
    tensor: Tensor | None = None

    @property
    def rules(self) -> dict[str, Any]:
        return {"window": (self.left, self.right), "q_offset": 0 if self.top_left else None}


def _last_keys(bias: Any) -> Meaning:
    return Meaning(bias._window_size - 1, 0)


def _both_ways(bias: Any) -> Meaning:
    return Meaning(bias.window_left, bias.window_right)


_MEANINGS: dict[str, Callable[[Any], Meaning]] = {
    "LowerTriangularMask": lambda bias: Meaning(right=0, top_left=True),
    "LowerTriangularMaskWithTensorBias": lambda bias: Meaning(right=0, top_left=True, tensor=bias._bias),
    "LowerTriangularFromBottomRightMask": lambda bias: Meaning(right=0),
    "LowerTriangularFromBottomRightLocalAttentionMask": _last_keys,
    "LocalAttentionFromBottomRightMask": _both_ways,
    "BlockDiagonalMask": lambda bias: Meaning(),
    "BlockDiagonalCausalMask": lambda bias: Meaning(right=0, top_left=True),
    "BlockDiagonalCausalLocalAttentionMask": lambda bias: Meaning(bias._window_size - 1, 0, top_left=True),
    "BlockDiagonalCausalFromBottomRightMask": lambda bias: Meaning(right=0),
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": _last_keys,
    "BlockDiagonalPaddedKeysMask": lambda bias: Meaning(),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": lambda bias: Meaning(right=0),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": _last_keys,
    "BlockDiagonalLocalAttentionPaddedKeysMask": _both_ways,
}


def meaning_of(bias: Any) -> Meaning:
    name = type(bias).__name__
    if name in _MEANINGS:
        return _MEANINGS[name](bias)
    if bias is None or isinstance(bias, Tensor):
        return Meaning(tensor=bias)
    raise TypeError(
        f"attn_bias must be a tensor, an attnmask.Mask or one of the classes in attnmask.xformers, got {name}. "
        "Of any other AttentionBias, pass its materialize()."
    )


def check_blocks(bias: Any, q_len: int, kv_len: int) -> None:
    covered = bias.q_seqinfo.seqstart_py[-1], bias.k_seqinfo.seqstart_py[-1]
    if covered != (q_len, kv_len):
        raise ValueError(
            f"This {type(bias).__name__} covers {covered[0]} queries and {covered[1]} keys, but there are {q_len} and "
            f"{kv_len}."
        )
