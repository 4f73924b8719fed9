"""The mask function that transformers calls once in a forward pass for each kind of layer."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.core.call import hides_below
from attnmask.core.errors import require_4d
from attnmask.integrations.transformers.checks import coverage_message, require
from attnmask.integrations.transformers.closures import Closure, read
from attnmask.integrations.transformers.packing import Packing, joint_ids, require_whole_samples
from attnmask.mask import Mask
from attnmask.positions import position_ids

_WINDOWS = ("window", "radius", "window_outside_blocks")
TOUCHED = (
    "This model works on its attention mask outside the attention function, so attnmask cannot serve it. "
    "Call attnmask.disable(model), or load it with another attn_implementation."
)


class PlannedMask:
    """Travels through a model in place of a 4D mask. A model that computes with it raises."""

    ndim = 4

    def __init__(self, mask: Mask, bias: Tensor | None = None) -> None:
        self.mask, self.bias = mask, bias

    @property
    def shape(self) -> torch.Size:
        return self.mask.shape

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "PlannedMask":
        return self

    def to(self, device: Any = None, non_blocking: bool = False, **casts: Any) -> "PlannedMask":
        if casts or not isinstance(device, (torch.device, str, int)):
            raise TypeError(TOUCHED)
        return PlannedMask(self.mask.to(device), None if self.bias is None else self.bias.to(device))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"An attnmask mask has no {name!r}. {TOUCHED}")

    def _touched(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(TOUCHED)

    __getitem__ = __invert__ = __lt__ = __gt__ = __and__ = __or__ = _touched
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _touched


class PackedMask:
    """Acts as a 2D mask of 0 and 1, and takes the packing to the mask function, past transformers' cast to bool.

    It is no subclass of `Tensor`, which `torch.export` and older versions of Dynamo cannot follow.
    """

    def __init__(self, values: Tensor, packing: Packing | None, pairs: Tensor | None = None) -> None:
        self.values, self.packing, self.pairs = values, packing, pairs  # `pairs` is the 4D mask that it stands for

    def to(self, *args: Any, **kwargs: Any) -> "PackedMask":
        return PackedMask(self.values.to(*args, **kwargs), self.packing, self.pairs)

    def view(self, *shape: Any) -> Any:
        values = self.values.view(*shape)
        return self if values.shape == self.values.shape else values

    def __getattr__(self, name: str) -> Any:
        return getattr(self.values, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.values[index]

    def __eq__(self, other: Any) -> Any:
        return self.values == other

    def __ne__(self, other: Any) -> Any:
        return self.values != other

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*[x.values if isinstance(x, PackedMask) else x for x in args], **(kwargs or {}))


def plan_tensor(mask: Tensor) -> PlannedMask:
    """Plans the pairs that a bool or additive 4D mask keeps."""
    require_4d("attention_mask", mask)
    if mask.is_floating_point():
        return PlannedMask(Mask.from_dense(~(mask.detach() < hides_below(mask.dtype))), mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"A 4D attention_mask must be bool or additive, got {mask.dtype}. For 0 and 1, use .bool().")
    return PlannedMask(Mask.from_dense(mask))


def plan_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Closure,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | PackedMask | PlannedMask | None = None,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **for_dense_masks: Any,
) -> PlannedMask | None:
    if isinstance(attention_mask, PlannedMask):  # generate() and some multimodal models plan ahead of the text model
        return attention_mask
    keys, packing = slice(kv_offset, kv_offset + kv_length), None
    if isinstance(attention_mask, PackedMask):  # with no packing, it stands in for no mask
        packing, pairs = attention_mask.packing, attention_mask.pairs
        if pairs is not None:
            if packing is not None and read(mask_function) != {"causal": True}:  # each sample keeps the model's window
                live = PackedMask(packing.live, packing)
                own: Any = plan_mask(batch_size, q_length, kv_length, mask_function, attention_mask=live, device=device)
                hidden = ~own.mask.to_dense().to(pairs.device) & packing.is_packed[:, :, None, None]
                pairs = pairs.masked_fill(hidden, -torch.inf if pairs.is_floating_point() else 0)
            return plan_tensor(pairs)
        attention_mask = None if packing is None else attention_mask.values
    rules: dict[str, Any] = {"q_offset": q_offset - kv_offset}
    if attention_mask is not None:
        _check_coverage(attention_mask, q_offset, q_length, keys.stop)
        rules["key_mask"] = _at(attention_mask, keys, False)
    if packing is not None:
        packing = packing.to(device)
        rules["segment_ids"] = _at(packing.segments, keys)

    form = read(mask_function)
    if form is not None and form["causal"] and "blocks" not in form and form.get("window", 1) < 1:
        # Qwen2-MoE asks for a window of no keys when it has no sliding layers.
        rules["kv_lengths"], form = torch.zeros(1, dtype=torch.long, device=device), {"causal": True}
    if form is not None:
        if allow_is_bidirectional_skip and len(rules) == len(form) == 1 and not form["causal"]:
            return None
        _add_segments(rules, form, packing, keys, device)
    if packing is not None and packing.branches is not None:
        if form is None or not form["causal"]:
            raise ValueError("branch_ids needs a causal, sliding-window or chunked mask, and this model has another.")
        if "blocks" in form or "radius" in form or form.get("window", keys.stop) < keys.stop:
            mask_function, form = _by_position_in_branch(form, packing, keys.stop), None
        else:
            rules["branch_ids"] = _at(packing.branches, keys)
    elif packing is not None and (windows := [0] if form is None else [form[x] for x in _WINDOWS if x in form]):
        exceeds = (torch.arange(keys.stop, device=device) >= min(windows)).any()  # on the device, so no length is fixed
        require_whole_samples(packing, "this model's window would count the tokens between them", exceeds)
    if form is None or form.get("window_outside_blocks", keys.stop) < keys.stop:
        shifted = lambda b, h, i, j: mask_function(b, h, i + q_offset, j + kv_offset)  # noqa: E731
        return PlannedMask(Mask.from_function(shifted, batch_size, None, q_length, kv_length, device, **rules))
    if "blocks" in form:
        rules["block_starts"] = _block_starts(_at(form["blocks"].to(device), keys, -1), rules)
    else:
        rules["causal"] = form["causal"]
    lefts = [form[name] - own for name, own in (("window", 1), ("radius", 0)) if name in form]
    if lefts:
        rules["window"] = (min(lefts), form.get("radius"))
    return PlannedMask(Mask(q_len=q_length, kv_len=kv_length, device=device, **rules))


def _at(per_token: Tensor, keys: slice, fill: int = 0) -> Tensor:
    """A static cache has more keys than there are tokens yet, and a sliding one has dropped the first."""
    missing = keys.stop - per_token.shape[1]
    return (pad(per_token, (0, missing), value=fill) if missing > 0 else per_token)[:, keys]


def _check_coverage(attention_mask: Tensor, q_offset: int | Tensor, q_length: int, key_count: int) -> None:
    if attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must be [batch, length] or 4D, got shape {list(attention_mask.shape)}.")
    covered, needed = attention_mask.shape[1], q_offset + q_length
    if covered >= key_count:
        return
    if isinstance(needed, Tensor) and (not needed.is_cpu or torch.compiler.is_compiling()):
        require((needed <= covered).all(), "attention_mask must cover the cached tokens too, and every image token.")
    elif covered < needed:
        raise ValueError(coverage_message(covered, int(q_offset), q_length))


def _add_segments(
    rules: dict[str, Any], form: dict[str, Any], packing: Packing | None, keys: slice, device: torch.device | str
) -> None:
    """Chunks, and the samples that transformers found by itself, divide the segments further."""
    divisions = [_at(form["segments"].to(device), keys)] if "segments" in form else []
    if "chunk" in form:
        position = torch.arange(keys.start, keys.stop, device=device) - form["left_padding"].to(device)[:, None]
        if packing is not None:
            position = _at(packing.positions(), keys).where(packing.is_packed, position)
        divisions.append(position // form["chunk"])
    for ids in divisions:
        rules["segment_ids"] = joint_ids(rules["segment_ids"], ids) if "segment_ids" in rules else ids


def _block_starts(blocks: Tensor, rules: dict[str, Any]) -> Tensor:
    """Tokens of one block, which has an id of 0 or more, see each other. Each other token is a block of its own."""
    starts = (blocks < 0) | (blocks != blocks.roll(1, 1))
    samples = rules.get("segment_ids", torch.zeros_like(blocks))
    seen = (blocks >= 0) & rules.get("key_mask", True)
    earlier = [position_ids(joint_ids(samples, ids.where(seen, -1))) for ids in (blocks, starts.cumsum(1))]
    require(
        ((earlier[0] == earlier[1]) | ~seen).all(),
        "The tokens that see each other both ways (by token_type_ids) must be one run for each block of a sample.",
    )
    return starts


def _by_position_in_branch(form: dict[str, Any], packing: Packing, key_count: int) -> Closure:
    """A window reaches from a branch straight into its prompt, over the branches between. No rule says that."""
    assert packing.branches is not None
    everything = slice(0, key_count)
    positions, branches = _at(packing.positions(), everything), _at(packing.branches, everything)
    blocks = _at(form["blocks"].to(branches.device), everything, -1) if "blocks" in form else None

    def allowed(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        distance = positions[b, i] - positions[b, j]
        sees = (j <= i) & (distance < form.get("window_outside_blocks", key_count))
        if blocks is not None:
            sees = sees | ((blocks[b, i] == blocks[b, j]) & (blocks[b, i] >= 0))
        near = (distance < form.get("window", key_count)) & (distance.abs() <= form.get("radius", key_count))
        return sees & near & ((branches[b, j] == 0) | (branches[b, j] == branches[b, i]))

    return allowed
