"""The one list of a mask's rules. Signatures, help texts, the op's schema and the check of names are made from it."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor

Window = Sequence[int | None]
Function = TypeVar("Function", bound=Callable[..., Any])


class RuleKeywords(TypedDict, total=False):
    """Rules, of which every given one must allow a pair:

    segment_ids: `[B, Lk]`, any integers in any order. A query sees the keys with its own id.
    pad_id: Tokens with this id see nothing and are seen by nothing.
    q_segment_ids: `[B, Lq]`, the queries' ids where they are not among the keys.
    key_mask: `[B, Lk]`. False or 0 hides a key from every query.
    kv_lengths: `[B]`, the filled part of a preallocated cache.
    causal: A query sees keys up to its own position.
    block_starts: `[B, Lk]`. Non-zero opens a block; a query sees its own block and all before it.
    window: `(left, right)`: keys from `position - left` to `position + right`. None is no bound.
    q_offset: Int or `[B]`, the first query's position among the keys. By default the queries come last.
    branch_ids: `[B, Lk]`. Within a segment, all see branch 0, and any other branch is seen only by itself.
    repeat_batch: Lets a rule's batch `n` divide the call's; row `b` then uses row `b % n`.
    """

    segment_ids: Tensor | None
    pad_id: int | None
    q_segment_ids: Tensor | None
    key_mask: Tensor | None
    kv_lengths: Tensor | None
    causal: bool
    block_starts: Tensor | None
    window: Window | None
    q_offset: int | Tensor | None
    branch_ids: Tensor | None
    repeat_batch: bool


class MaskKeywords(RuleKeywords, total=False):
    """The rules, and the sizes that are needed where no tensor tells them."""

    q_len: int | None
    kv_len: int | None
    device: torch.device | str | None


# The value with which a keyword counts as not given.
DEFAULTS = {name: False if kind is bool else None for name, kind in MaskKeywords.__annotations__.items()}


def given_rules(caller: str, rules: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that say something. An unknown one is an error in the name of `caller`."""
    given = {}
    for name, rule in rules.items():
        if name not in DEFAULTS:
            raise TypeError(f"{caller}() has no argument {name!r}. A mask's rules are {', '.join(DEFAULTS)}.")
        if rule is not None and rule is not DEFAULTS[name]:
            given[name] = rule
    return given


def lists_rules(function: Function) -> Function:
    """Spells out a function's `**rules` for `help` and `inspect.signature`, as `Unpack` does for editors."""
    signature = inspect.signature(function)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    rules = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=kind)
        for name, kind in MaskKeywords.__annotations__.items()
        if name not in signature.parameters
    ]
    heading, _, meanings = inspect.cleandoc(RuleKeywords.__doc__ or "").partition("\n\n")
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{heading}\n{textwrap.indent(meanings, '    ')}"
    vars(function)["__signature__"] = signature.replace(parameters=own + rules)
    return function
