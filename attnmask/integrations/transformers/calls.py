"""Stands in front of the `forward` of each model, and of the models inside it.

Each call is read from its own arguments and leaves nothing behind, so recomputation and nested calls need no care. A
head has its labels cut and hands the rest on. The model that builds the masks gets the packing, and positions to match.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnmask.integrations.by_name import NAME
from attnmask.integrations.methods import Method
from attnmask.integrations.transformers import packing as packed
from attnmask.integrations.transformers.attention import FAMILY, PROBE, UNSERVED
from attnmask.integrations.transformers.backbone import hand_over, mark_cache, unmet_need
from attnmask.integrations.transformers.labels import cut_labels, with_branched_loss
from attnmask.integrations.transformers.masks import TOUCHED, PackedMask, PlannedMask
from attnmask.integrations.transformers.packing import BOUNDS, Inputs, Packing, is_tensor, refuse_packing
from attnmask.integrations.transformers.verdicts import Verdict, doubt, judge

_OWN_LOSS = "{} has a loss of its own, which cannot follow branch_ids. Pass no labels, and use token_log_probs."


def forward(stock: Method) -> Method:
    names = positional_names(stock)

    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, PreTrainedModel) or is_enabled(model):
            return call(model, stock, kwargs, names or inherited_names(type(model)), args)
        if kwargs.pop("branch_ids", None) is not None:
            raise ValueError("branch_ids needs attnmask's attention. Call attnmask.enable(model).")
        return stock(model, *args, **kwargs)

    branches = inspect.Parameter("branch_ids", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = {"branch_ids": branches, **inspect.signature(stock).parameters}.values()
    vars(method)["__signature__"] = inspect.Signature(sorted(parameters, key=lambda x: x.kind))  # Trainer reads it
    return method


def is_enabled(model: Any) -> bool:
    configs = [model.config] + [getattr(model.config, name, None) for name in getattr(model.config, "sub_configs", ())]
    return NAME in [getattr(config, "_attn_implementation", None) for config in configs]


@torch.compiler.assume_constant_result
def positional_names(function: Method) -> tuple[str, ...]:
    return tuple(name for name, x in inspect.signature(function).parameters.items() if x.kind < x.VAR_POSITIONAL)[1:]


@torch.compiler.assume_constant_result
def inherited_names(cls: type) -> tuple[str, ...]:
    """Those of the nearest `forward` that names any: one of `*args` hands them on."""
    return next(filter(None, (positional_names(vars(x)["forward"]) for x in cls.__mro__ if "forward" in vars(x))), ())


def call(model: Any, stock: Method, kwargs: Inputs, names: tuple[str, ...] = (), args: tuple[Any, ...] = ()) -> Any:
    """`stock(model, *args, **kwargs)`, with the results that its samples have apart."""
    title, names = type(model).__name__, names[: len(args)]
    if any(name in kwargs for name in names):
        return stock(model, *args, **kwargs)  # which raises
    if getattr(model, FAMILY, None) == "unserved":
        raise ValueError(f"{title} has no attention that attn_implementation={NAME!r} reaches.")
    if kwargs.get("output_attentions", getattr(getattr(model, "config", None), "output_attentions", False)):
        raise ValueError(UNSERVED["output_attentions"])  # not all models pass it to their layers
    inputs = {**dict(zip(names, args, strict=False)), **kwargs}
    tokens = packed.tokens_of(inputs)

    def run(inputs: Inputs) -> Any:
        named = {name: x for name, x in inputs.items() if name not in names and (name != "branch_ids" or x is not None)}
        try:
            return stock(model, *[inputs.get(name) for name in names], *args[len(names) :], **named)
        except TypeError as error:
            if PlannedMask.__name__ in str(error):  # a torch function was given it
                raise TypeError(TOUCHED) from error
            raise

    if tokens is None and getattr(model, FAMILY, None) == "part":  # a tower, which is handed the text's arguments
        inputs = {name: x for name, x in inputs.items() if name in names or name not in ("branch_ids", *BOUNDS)}
    if isinstance(inputs.get("attention_mask"), PackedMask):
        return run(inputs)
    verdict = Verdict("it was given no [batch, length] input_ids") if tokens is None else _judge(model, stock, inputs)
    reason = verdict.refusal if tokens is None else unmet_need(model, inputs, tokens, verdict)
    message = f"{title} cannot take packed samples or branch_ids: {{}}."
    if reason is None and tokens is not None:
        output = _run_packed(model, stock, run, inputs, tokens, verdict)
        states = output.get("last_hidden_state", output.get("logits")) if isinstance(output, Mapping) else None
        if is_tensor(states, 3) and states.shape[1] > tokens.shape[1]:
            refuse_packing(inputs, message.format("it adds tokens to the row"))
        return output
    try:
        refuse_packing(inputs, message.format(reason))
    except ValueError:
        if getattr(model, PROBE, None) is None:
            doubt(model)
        raise
    return run(hand_over(model, inputs, tokens, None, verdict) if verdict.builds_masks else inputs)


def _judge(model: Any, stock: Method, inputs: Inputs) -> Verdict:
    tokens: Any = packed.tokens_of(inputs)
    probe = getattr(model, PROBE, None)
    if probe is not None and probe.sees(model, stock, inputs):
        return probe.verdict
    ways = tuple(name for name in ("position_ids", *BOUNDS) if inputs.get(name) is not None)
    eager = not torch.compiler.is_compiling()
    fresh = bool(tokens.shape[1] != 1) if eager else torch.compiler.is_dynamo_compiling()
    case = id(model), stock, call, ways, str(tokens.device), fresh
    verdict = judge(*case, eager)
    if verdict.refusal == "":
        try:
            refuse_packing(inputs, "packed")
        except ValueError:
            return judge(*case, False)
    return verdict


def _run_packed(model: Any, stock: Method, run: Method, inputs: Inputs, tokens: Tensor, verdict: Verdict) -> Any:
    has_labels = verdict.shifts_labels and any(inputs.get(name) is not None for name in ("labels", "shift_labels"))
    routes = inputs.get("output_router_logits") or (inputs.get("output_router_logits") is None and verdict.routes)
    cached = packed.may_be_cached(inputs)
    needed = verdict.builds_masks or has_labels or routes or verdict.row_shapes or not verdict.jumps
    packing, given = packed.find_packing(inputs, tokens) if needed else None, dict(inputs)
    branched = packing is not None and packing.branches is not None and has_labels
    if branched:
        if inputs.get("shift_labels") is not None:
            raise ValueError("shift_labels cannot say that a prompt's last token predicts every branch. Pass labels.")
        if not verdict.has_plain_loss or inputs.get("fused_lm_head"):  # TRL's gives no logits
            raise ValueError(_OWN_LOSS.format(type(model).__name__))
        given.update(labels=None, return_dict=True)
    elif packing is not None and has_labels:
        given.update(cut_labels(inputs, packing, tokens))
    if packing is not None and not verdict.jumps:
        packed.require_whole_samples(packing, "this model would count the tokens between them")
    if verdict.builds_masks:
        given = hand_over(model, given, tokens, packing, verdict)
    elif routes and packing is not None and is_tensor(inputs.get("attention_mask"), 2) and not cached:
        # The router's loss weighs tokens by the mask, so the ids go by another way if that reaches the backbone.
        weights: Inputs = {"attention_mask": packing.live.to(inputs["attention_mask"].dtype)}
        weights.update({} if any(inputs.get(x) is not None for x in BOUNDS) else {"seq_idx": packing.segments})
        other = _judge(model, stock, {**inputs, **weights})
        given.update(weights if other.refusal is None and other.has_plain_loss else {})
    output = run(given)
    if verdict.builds_masks:
        mark_cache(inputs, output, tokens, packing)
    if packing is not None and verdict.row_shapes:
        output = _void_rows(output, packing, verdict.row_shapes)
    if not branched or packing is None:
        return output
    output = with_branched_loss(model, output, inputs["labels"], packing, inputs.get("num_items_in_batch"))
    as_dict = model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if as_dict else output.to_tuple()


def _void_rows(output: Any, packing: Packing, shapes: tuple[tuple[int, ...], ...]) -> Any:
    """A packed row has no one `pooler_output`."""

    def void(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.dim() or not x.is_floating_point() or tuple(x.shape[1:]) not in shapes:
            return x
        return x.masked_fill(packing.is_packed.to(x.device).view(-1, *[1] * (x.dim() - 1)), torch.nan)

    if isinstance(output, Mapping):
        return type(output)(**{name: void(x) for name, x in output.items()})
    return getattr(output, "_make", tuple)([void(x) for x in output])
