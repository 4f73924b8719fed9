"""Stands in front of a transformers model's `forward` and `generate`.

A forward hook would not do: PEFT and others call `forward` directly, and the loss would cross samples.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from attnmask.integrations import Undo, override
from attnmask.integrations.transformers_attention import UNSERVED
from attnmask.integrations.transformers_by_name import NAME
from attnmask.integrations.transformers_inputs import Inputs, prepare, recount, refuse_packing
from attnmask.integrations.transformers_masks import TOUCHED, PlannedMask
from attnmask.integrations.transformers_models import FAMILY, TRAITS, Traits
from attnmask.integrations.transformers_packing import (
    IGNORED,
    Packing,
    Scope,
    predictors,
    refuse,
    require_shape,
    running,
)

_PACKING_KEYWORDS = frozenset(["attention_mask", "branch_ids", "seq_idx", "cu_seq_lens_q"])


class _Method:
    """Takes the model first, like a function of its class. Unlike a closure, it survives copying and pickling."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.__name__ = name
        self.replaced = vars(model).get(name)
        # Trainer and generate() read the signature, to decide what to pass. Annotations may not pickle.
        parameters = [
            x.replace(annotation=x.empty) for x in inspect.signature(getattr(model, name)).parameters.values()
        ]
        if name == "forward" and all(x.name != "branch_ids" for x in parameters):
            parameters.append(inspect.Parameter("branch_ids", inspect.Parameter.KEYWORD_ONLY, default=None))
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = inspect.Signature(sorted([own, *parameters], key=lambda x: x.kind))

    def bound_to(self, model: nn.Module) -> Any:
        method: Any = partial(self, model)
        method.__func__, method.__name__ = self, self.__name__  # accelerate rebinds `__func__` for mixed precision
        return method

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        stock = partial(getattr(type(model), self.__name__), model) if self.replaced is None else self.replaced
        traits, outer = getattr(model, TRAITS, None), running.scope
        if traits is None or NAME not in (model.config._attn_implementation, traits.text_config._attn_implementation):
            if kwargs.get("branch_ids") is not None:
                raise ValueError("branch_ids needs attnmask's attention. Call attnmask.enable(model).")
            return stock(*args, **kwargs)
        if outer is not None and outer.family is getattr(model, FAMILY):
            return stock(*args, **kwargs)
        if not traits.is_served:
            raise ValueError(f"{type(model).__name__} has no attention that attn_implementation={NAME!r} reaches.")
        if kwargs.get("output_attentions", traits.text_config.output_attentions):  # not all pass it to their layers
            raise ValueError(UNSERVED["output_attentions"])
        if self.__name__ == "forward" and traits.is_textless and _PACKING_KEYWORDS.isdisjoint(kwargs):
            return stock(*args, **kwargs)  # with no side effect, so that a checkpoint around a vision tower compiles
        scope = running.scope = Scope(getattr(model, FAMILY), traits.text_config)
        try:
            if self.__name__ == "generate":
                _refuse_packed_prompts(args, kwargs)
                return stock(*args, **kwargs)
            return _forward(model, stock, traits, scope, args, kwargs)
        except TypeError as error:
            if PlannedMask.__name__ in str(error):  # a torch function was given it
                raise TypeError(TOUCHED) from error
            raise
        finally:
            running.scope = outer


def intercept(model: nn.Module) -> Iterator[Undo]:
    for name in ("forward", "generate"):
        if hasattr(model, name) and not _is_intercepted(model, name):
            vars(model)[name] = _Method(model, name).bound_to(model)
            yield partial(_release, model, name)
    yield override(model, "_replicate_for_data_parallel", partial(_replicate, model))


def _is_intercepted(model: nn.Module, name: str) -> bool:
    return isinstance(getattr(vars(model).get(name), "__func__", None), _Method)


def _release(model: nn.Module, name: str) -> None:
    """What another library has wrapped since then stays, and passes calls through once the traits are gone."""
    if _is_intercepted(model, name):
        replaced = vars(model).pop(name).__func__.replaced
        if replaced is not None:
            vars(model)[name] = replaced


def _replicate(model: nn.Module) -> nn.Module:
    replica = type(model)._replicate_for_data_parallel(model)
    if _is_intercepted(model, "forward"):
        vars(replica)["forward"] = vars(model)["forward"].__func__.bound_to(replica)
    return replica


def _refuse_packed_prompts(args: tuple[Any, ...], kwargs: Inputs) -> None:
    message = (
        "generate() continues one prompt in each row, so it takes no packed samples or branch_ids. Pad on the left."
    )
    refuse_packing({"input_ids": args[0] if args else kwargs.get("inputs"), **kwargs}, message)


def _forward(
    model: Any, stock: Callable[..., Any], traits: Traits, scope: Scope, args: tuple[Any, ...], kwargs: Inputs
) -> Any:
    names = traits.positional[: len(args)]
    for name in names:
        if name in kwargs:
            raise TypeError(f"{type(model).__name__}.forward() got multiple values for argument {name!r}.")
    inputs = {**dict(zip(names, args, strict=False)), **kwargs}
    prepare(inputs, traits, scope, type(model).__name__)
    packing, labels = scope.packing, None
    if packing is not None and packing.branches is not None and traits.shifts_labels:
        if inputs.get("shift_labels") is not None:
            raise ValueError("shift_labels cannot say that a prompt's last token predicts every branch. Pass labels.")
        labels = inputs.get("labels")
        if labels is not None:
            as_tuple = not (model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"])
            inputs.update(labels=None, return_dict=True)
    output = stock(*[inputs[name] for name in names], *args[len(names) :], **_without(inputs, names))
    if packing is None:
        return output
    if not scope.packing_applied:
        refuse(packing.is_packed, f"{type(model).__name__} builds its own mask, so it cannot take packed samples.")
    if labels is None:
        return output
    output = _with_branched_loss(model, output, labels, packing, inputs)
    return output.to_tuple() if as_tuple else output


def _without(inputs: Inputs, names: tuple[str, ...]) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in names}


def _with_branched_loss(model: Any, output: Any, labels: torch.Tensor, packing: Packing, inputs: Inputs) -> Any:
    """The logits of a prompt's last token serve the first label of every branch, which no shift can express."""
    logits = output.logits
    require_shape("labels", labels.shape, packing.live.shape)
    require_shape("logits", logits.shape[:2], packing.live.shape)
    source = predictors(packing).to(logits.device)
    targets = labels.to(logits.device).masked_fill(source < 0, IGNORED)
    recount(inputs, labels[:, 1:], targets)
    loss = model.loss_function(
        logits=logits[torch.arange(len(source), device=source.device)[:, None], source.clamp_min(0)],
        labels=None,
        shift_labels=targets,
        vocab_size=logits.shape[-1],
        num_items_in_batch=inputs.get("num_items_in_batch"),
    )
    if getattr(output, "aux_loss", None) is not None:
        loss = loss + getattr(model, TRAITS).text_config.router_aux_loss_coef * output.aux_loss.to(loss.device)
    return type(output)(loss=loss, **output)
