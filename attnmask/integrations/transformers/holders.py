"""What reads a batch before an enabled model does: `generate`, `Trainer`, a stock head, PEFT and a pooler.

Their classes are wrapped once a model is enabled, and the wrappers do nothing more for any other model.
"""

import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from attnmask.integrations.imports import when_imported, wrap_method
from attnmask.integrations.methods import Method
from attnmask.integrations.transformers.attention import FAMILY
from attnmask.integrations.transformers.backbone import require_same_packing
from attnmask.integrations.transformers.calls import call, inherited_names, is_enabled, positional_names
from attnmask.integrations.transformers.labels import cut_labels
from attnmask.integrations.transformers.packing import find_packing, is_tensor, refuse_packing, tokens_of


def watch() -> None:
    PreTrainedModel.__call__ = _call_head  # type: ignore[method-assign]
    wrap_method(GenerationMixin, "generate", _generate)
    when_imported("transformers.trainer", _watch_trainer)
    when_imported("peft.peft_model", _watch_peft)
    when_imported("sentence_transformers", _watch_poolers)


def _holds_enabled(model: Any) -> bool:
    if getattr(model, FAMILY, None) is not None and getattr(model, "config", None) is not None:
        return is_enabled(model)
    return isinstance(model, PreTrainedModel) and any(_holds_enabled(x) for x in model.children())


def _call_head(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if hasattr(model, FAMILY) or not _holds_enabled(model):
        return _call_module(model, *args, **kwargs)
    return call(model, _call_module, kwargs, inherited_names(type(model)), args)


def _call_module(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*args, **kwargs)  # looked up late, since torch.fx replaces it


def _generate(stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _holds_enabled(model):
        message = "generate() continues one prompt in each row, so it takes no packed samples or branch_ids."
        refuse_packing(
            {"input_ids": args[0] if args else kwargs.get("inputs"), **kwargs}, message + " Pad on the left."
        )
        require_same_packing(kwargs, None)
    return stock(model, *args, **kwargs)


def _watch_trainer(library: Any) -> None:
    def get_batch_samples(stock: Method, trainer: Any, epoch_iterator: Iterator[Any], *args: Any, **kw: Any) -> Any:
        return stock(trainer, (_for_trainer(trainer, batch, library) for batch in epoch_iterator), *args, **kw)

    def prepare_inputs(stock: Method, trainer: Any, inputs: Any) -> Any:
        return _for_trainer(trainer, stock(trainer, inputs), library)

    wrap_method(library.Trainer, "get_batch_samples", get_batch_samples)
    wrap_method(library.Trainer, "_prepare_inputs", prepare_inputs)  # for evaluation


def _for_trainer(trainer: Any, batch: Any, library: Any) -> Any:
    """A trainer counts labels, and may keep them from the model for a loss of its own."""
    model = next((x for x in trainer.model.modules() if isinstance(x, PreTrainedModel)), None)
    tokens = tokens_of(dict(batch)) if isinstance(batch, MutableMapping) and _holds_enabled(model) else None
    if model is None or tokens is None:
        return batch
    batch, mask = copy.copy(batch), batch.get("attention_mask")
    if isinstance(model, GenerationMixin) and not model.config.is_encoder_decoder:
        is_own = type(trainer).compute_loss is not library.Trainer.compute_loss
        is_own = is_own or trainer.label_smoother is not None or trainer.compute_loss_func is not None
        if is_own and batch.get("branch_ids") is not None and batch.get("labels") is not None:
            raise ValueError(
                f"This {type(trainer).__name__} computes its loss outside the model, where a shift cannot follow "
                "branch_ids. Leave the loss to the model, or pass no labels and use token_log_probs."
            )
        packing = find_packing(batch, tokens)
        batch.update({} if packing is None else cut_labels(batch, packing, tokens))
    if is_tensor(mask, 2):
        batch["attention_mask"] = mask.view_as(mask)
        vars(batch["attention_mask"])["sum"] = (mask != 0).sum  # by which trainers count tokens
    return batch


def _watch_peft(library: Any) -> None:
    def forward(stock: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        base = model.get_base_model()
        if _holds_enabled(base) and (model.active_peft_config.is_prompt_learning or not hasattr(base, FAMILY)):
            refuse_packing(
                {**dict(zip(positional_names(stock), args, strict=False)), **kwargs},
                "PEFT's virtual tokens go before a whole row, so they take no packed samples. Pad the batch instead."
                if model.active_peft_config.is_prompt_learning
                else "Packed samples need the head to be enabled too. Call attnmask.enable on the outermost model.",
            )
        return stock(model, *args, **kwargs)

    for cls in (library.PeftModel, *library.PeftModel.__subclasses__()):
        if "forward" in vars(cls):
            wrap_method(cls, "forward", forward)


def _watch_poolers(library: Any) -> None:
    def forward(stock: Method, model: nn.Module, input: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, PreTrainedModel) and _holds_enabled(x) for x in model.modules()):
            refuse_packing(input, f"{type(model).__name__} gives one result for a row, so it takes no packed samples.")
        return stock(model, input, *args, **kwargs)

    for name in ("SentenceTransformer", "SparseEncoder", "CrossEncoder"):
        wrap_method(getattr(library, name, None), "forward", forward)
