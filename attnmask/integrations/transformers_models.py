"""What a transformers model's structure tells: whether attnmask reaches its attention, and whether it can be packed."""

import inspect
import re
from typing import Any, NamedTuple

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from attnmask.integrations.methods import uses

FAMILY, TRAITS = "_attnmask_family", "_attnmask_traits"

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXERS = re.compile("Mamba|Recurren|DeltaNet|LinearAttention|Lightning|ShortConv|Indexer|CrossAttention|N[Gg]ram|Blt")
_ROW_HEADS = re.compile("SequenceClassification|MultipleChoice|QuestionAnswering|NextSentence|PreTraining|DoubleHeads")
_COUNT_UNMASKED = {"opt"}
_COUNT_FROM_ONE = {"paligemma"}


class Numbering(NamedTuple):
    """The position ids that a model gives itself. They must be known, to be passed on in a batch that is not packed."""

    origin: int = 0
    skips_masked: bool = False
    skipped_token: int | None = None


class Traits(NamedTuple):
    text_config: Any
    positional: tuple[str, ...]  # the names of the arguments of `forward`
    refusal: str | None  # why the model cannot be packed
    numbering: Numbering | None
    longest_row: int | None
    shifts_labels: bool
    is_served: bool
    is_textless: bool  # takes neither tokens nor a mask


class Family:
    """Marks the modules that were switched together."""


def calls_interface(module: nn.Module) -> bool:
    """Whether the module looks its attention up by the name in its config."""
    classes = [cls for cls in type(module).__mro__ if issubclass(cls, nn.Module) and cls is not nn.Module]
    methods = [x for cls in classes if cls is not PreTrainedModel for x in vars(cls).values() if inspect.isfunction(x)]
    return any(uses(method, "ALL_ATTENTION_FUNCTIONS") for method in methods)


def traits_of(model: PreTrainedModel, attending: set[nn.Module]) -> Traits:
    """`attending` holds the modules that call the interface."""
    try:
        config = model.config.get_text_config()
    except ValueError:  # it has several
        config = model.config
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is config]
    modules = list((parts[0] if parts else model).modules())
    parameters = inspect.signature(type(model).forward).parameters
    positional = tuple(name for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD)[1:]
    return Traits(
        config,
        positional,
        _refusal(model, config, modules, set(parameters), attending),
        _numbering(model, modules),
        # Llama 4 scales a query by its index in the row, from this index on.
        int(config.floor_scale) - 1 if getattr(config, "attn_temperature_tuning", False) else None,
        isinstance(model, GenerationMixin),
        any(module in attending for module in model.modules()),
        {"input_ids", "inputs_embeds", "decoder_input_ids", "attention_mask"}.isdisjoint(parameters),
    )


def _refusal(
    model: PreTrainedModel, config: Any, modules: list[nn.Module], arguments: set[str], attending: set[nn.Module]
) -> str | None:
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    if _ROW_HEADS.search(type(model).__name__):
        return "its head gives one result for a whole row"
    layers = [kind for kind in getattr(config, "layer_types", None) or () if kind not in _PLAIN_LAYERS]
    layers += [type(x).__name__ for x in modules if _mixes_tokens(x)]
    if layers:
        return f"its {layers[0]} layers mix tokens outside attention"
    if not any(module in attending for module in modules):
        return "its text model has attention of its own"
    if not {"input_ids", "attention_mask", "position_ids"} <= arguments:
        return "it does not take input_ids, attention_mask and position_ids"
    return None


def _mixes_tokens(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv1d):
        return module.kernel_size != (1,)
    if getattr(module, "trigram_input", False):  # MobileBERT
        return True
    return isinstance(module, nn.RNNBase) or _MIXERS.search(type(module).__name__) is not None


def _numbering(model: PreTrainedModel, modules: list[nn.Module]) -> Numbering | None:
    if any(hasattr(part, "get_rope_index") or hasattr(part, "rope_deltas") for part in model.modules()):
        return None  # positions on several axes, which depend on the images
    for module in modules:
        if hasattr(module, "create_position_ids_from_inputs_embeds"):  # RoBERTa and its kin
            padding_idx: Any = module.padding_idx
            return Numbering(origin=padding_idx + 1, skipped_token=padding_idx)
    kind = model.config.model_type
    forwards = [type(part).forward for part in (model, *modules) if isinstance(part, PreTrainedModel)]
    if kind not in _COUNT_UNMASKED and any(uses(forward, "cumsum") for forward in forwards):
        return None  # it may count positions along its mask
    return Numbering(origin=int(kind in _COUNT_FROM_ONE), skips_masked=kind in _COUNT_UNMASKED)
