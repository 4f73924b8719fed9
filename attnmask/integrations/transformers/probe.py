"""Finds out whether a model keeps packed samples apart, by running it on one short row of three.

The middle sample must come out as it does alone, and hold no NaN when the embeddings of the others are NaN. That needs
no tolerance, and also shows a mixer whose weights are still zero.
"""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import _disable_current_modes
from transformers import GenerationMixin, PreTrainedModel

from attnmask.functional import attention
from attnmask.integrations.methods import Method, stock_method, uses
from attnmask.integrations.transformers.attention import FAMILY, PROBE, attention_layers
from attnmask.integrations.transformers.labels import IGNORED
from attnmask.integrations.transformers.packing import BOUNDS, Inputs, is_tensor, tokens_of
from attnmask.positions import position_ids

_FAILED = "a run on text alone, to learn whether its layers mix tokens outside attention, raised"
_PER_TOKEN = re.compile(r"torch\.nn\.modules\.(linear|activation|dropout|normalization|sparse|container|loss)")


class Verdict(NamedTuple):
    """On one `forward` of a model. It holds constants alone, for Dynamo."""

    refusal: str | None = None  # why it cannot be packed
    builds_masks: bool = False  # else it hands its arguments on to a model that does
    is_innermost: bool = False
    shifts_labels: bool = False
    routes: bool = False  # whether it has a router's loss by default
    numbering: tuple[int, int, bool, int | None] | None = None  # see `backbone._number`
    jumps: bool = True  # whether a sample may have gaps, as a branch does
    has_plain_loss: bool = False
    row_shapes: tuple[tuple[int, ...], ...] = ()  # of the outputs that belong to a whole row


def is_librarys(function: Any) -> bool:
    """Whether a function or class comes from a library that hands a mask on as it is, and not from the user."""
    module = getattr(inspect.unwrap(getattr(function, "func", function)), "__module__", None) or ""
    return re.match(r"(torch|transformers|transformers_modules|accelerate|peft)\.", module) is not None


class Probe:
    """`ways` names the arguments beside the mask that the call was given. The probe packs by them, if there are any."""

    def __init__(self, model: Any, stock: Method, call: Method, ways: tuple[str, ...], device: torch.device) -> None:
        self.model, self.stock, self.call, self.ways, self.device = model, stock, call, ways, device
        models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
        self.inner, self.config = [x for x in models if x is not model], models[0].config
        self.special = {x for name, x in vars(self.config).items() if "token" in name and type(x) is int}
        self.embeddings: set[nn.Module] = {x for x in model.modules() if isinstance(x, nn.Embedding)}
        with contextlib.suppress(NotImplementedError, AttributeError):
            self.embeddings |= {models[0].get_input_embeddings()}
        with contextlib.suppress(ValueError):  # it has several
            self.config = self.config.get_text_config()
        is_bystander = model is models[0] and not hasattr(model, FAMILY)  # a stock head, met in its `__call__`
        source = stock if hasattr(stock, "__wrapped__") else stock_method(model, "forward")
        self.is_users = not is_librarys(source if is_bystander else stock)
        bases = [vars(x)["forward"] for x in type(model).__mro__ if "forward" in vars(x) and x is not nn.Module]
        innermost = not any(map(attention_layers, self.inner))
        delegates = not innermost or (self.is_users and any(map(is_librarys, bases)))
        builds = not delegates or uses(source, re.compile(r"create_\w*mask").match)
        routes = bool(getattr(self.config, "output_router_logits", False))
        builds = builds and not is_bystander
        self.verdict = Verdict(None, builds, innermost, isinstance(model, GenerationMixin), routes)
        self.ran: set[nn.Module] = set()
        self.inner_positions: Tensor | None = None
        self.tolerance = 2e-3

    def run(self) -> Verdict:
        if self.device.type == "meta":
            return self.verdict._replace(numbering=(0, 0, False, None))
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            return self.verdict._replace(refusal="it has cross-attention")
        try:
            with self._undisturbed():
                refusal = self._examine()
        except Exception as error:
            refusal = str(error).partition("branch_ids: ")[2][:-1] or f"{_FAILED} {error!r}"
            inside = {self.model, *(x for model in self.inner for x in model.modules())}
            own = [x for x in self.model.modules() if x not in inside and (x._parameters or not x._modules)]
            adds_no_mixer = all(_PER_TOKEN.match(type(x).__module__) and not x._modules for x in own)
            if self.is_users and not self.verdict.builds_masks and adds_no_mixer:
                refusal = None  # it needs more arguments, and the models inside it answer for themselves
        if refusal is not None and self.verdict.is_innermost and not self.verdict.builds_masks:
            self.verdict = self.verdict._replace(builds_masks=True)  # it may call its parent by name, not by `super()`
            return self.run()
        return self.verdict._replace(refusal=refusal)

    def sees(self, model: nn.Module, stock: Method, inputs: Inputs) -> bool:
        """Whether this call is the probe's own. A mask that a user's code chose for an inner call is not on trial."""
        is_own = model is self.model and stock is self.stock
        mask, tokens = inputs.get("attention_mask"), tokens_of(inputs)
        is_handed_on = not is_own and not self.verdict.builds_masks and (mask is None or is_tensor(mask, 2))
        if is_handed_on and tokens is not None and tokens.shape[:2] == self.ids.shape:
            self.inner_positions = inputs.get("position_ids")
            if self.is_users and mask is not self.mask:
                inputs["attention_mask"] = self.ids
        return is_own

    def __call__(self, embedding: nn.Module, args: Any, output: Any) -> Any:
        if self.poison is None or getattr(embedding, PROBE) is not self or output.shape[:2] != self.poison.shape:
            return None
        return output.masked_fill(self.poison.to(output.device).view(1, -1, *[1] * (output.dim() - 2)), torch.nan)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        """Gives NaN to just the queries that see it, and rounds alike wherever a sample lies."""
        self.ran.add(module)
        self.tolerance = max(self.tolerance, torch.finfo(q.dtype).eps ** 0.5)
        options = {name: x.float().nan_to_num() if isinstance(x, Tensor) else x for name, x in options.items()}
        with torch.autocast(q.device.type, enabled=False):
            out = attention(q.float().nan_to_num(), k.float().nan_to_num(), v.float().nan_to_num(), mask, **options)
        bad = (k.isnan().any(3) | v.isnan().any(3)).any(1)[:, None, None]
        bad = (bad if mask is None else bad & mask.to_dense()).any(3, keepdim=True)
        return out.to(q.dtype).masked_fill(bad | q.isnan().any(3, keepdim=True), torch.nan)

    def _examine(self) -> str | None:
        limit = max(16, getattr(self.config, "max_position_embeddings", None) or 512)
        length = min(67, limit - 3) | 1
        self.index = index = torch.arange(length, device=self.device)[None]
        words = [x for x in range(min(self.config.vocab_size, 256)) if x not in self.special][-31:]
        tokens = torch.tensor(words, device=self.device)[index * 7 % len(words)]
        if self.verdict.builds_masks:
            self._find_numbering(tokens, limit - length)
        with contextlib.suppress(Exception):  # it takes no labels, or none for each token
            self._find_loss(tokens)
        ids, first = 1 + (index >= length - 8) + (index >= length - 3), length - 8
        middle, outputs = ids == 2, self._outputs(tokens, ids, poison=ids != 2)
        rows = tuple(tuple(x.shape[1:]) for x in outputs if x.shape[:2] != ids.shape)
        if rows and len(rows) == len(outputs):
            return "its head gives one result for a whole row"
        self.verdict = self.verdict._replace(row_shapes=rows)
        reached = self._per_token(outputs).isnan().any(2)
        alone = self._per_token(self._outputs(tokens.roll(-first, 1), (index < 5).long()))[:, :5]

        def error(row: Tensor, ids: Tensor, at: Tensor, **options: Any) -> float:
            return _distance(self._per_token(self._outputs(row, ids, **options))[at], alone)

        packed_error, untold_error = error(tokens, ids, middle), torch.inf
        if not reached.any():
            return "it has no embedding through which to try whether its layers mix tokens"
        if reached[middle].any():
            # A kernel that is told where samples end may multiply by 0 there, which does not stop NaN.
            with contextlib.suppress(ValueError):
                untold = tuple(x for x in self.ways if x not in BOUNDS)
                untold_error = 0 if untold == self.ways else error(tokens, ids, middle, ways=untold)
            if not 100 * packed_error < untold_error:
                return "its layers mix tokens outside attention, or it builds its own mask"
        if not packed_error <= self.tolerance:
            return "a sample's result depends on its place in the row, whatever its position_ids"
        # Four tokens of another branch, put in before the middle sample's last two, must change nothing.
        fork, ids = (index >= first - 1) & (index < first + 3), ids + ((index >= first - 4) & (index < first))
        forked = tokens.where((ids != 2) | (index >= first - 1), tokens.roll(-4, 1))
        jumps, branches = False, fork + 2 * (middle & ~fork)
        with contextlib.suppress(Exception):
            jump_error = functools.partial(error, forked, ids, (ids == 2) & ~fork, branch_ids=branches)
            found = jump_error()  # beyond rounding, it must be far below that of positions that count the branch
            counts = self.inner_positions is not None and (self.inner_positions.diff() == 1)[..., first:-3].all()
            is_small = found <= 4 * packed_error + 1e-6 or 4 * found < jump_error(position_ids=position_ids(ids))
            jumps = not counts and is_small and found <= self.tolerance
        self.verdict = self.verdict._replace(jumps=jumps)
        used = {id(getattr(x, "config", None)) for x in self.ran}
        idle = any(id(getattr(x, "config", x)) in used for x in attention_layers(self.model) - self.ran)
        return "it has cross-attention, or other attention that text alone does not reach" if idle else None

    def _find_numbering(self, tokens: Tensor, room: int) -> None:
        """That by which a padded row comes out as it does with no position_ids."""
        below = -any(hasattr(x, "offset") for x in self.embeddings)  # as OPT pads
        numberings: list[Any] = [None, (0, 0, False, None), (0, below, True, None), (1, 1, False, None)]
        pad_id, mask = getattr(self.config, "pad_token_id", None), (self.index > 1) & (self.index != 6)
        if type(pad_id) is int and 0 <= pad_id < min(room, self.config.vocab_size):  # RoBERTa counts on from it
            tokens = tokens.masked_fill(self.index == 4, pad_id)
            numberings.append((pad_id + 1, pad_id, False, pad_id))
        results, errors = [], {}
        for numbering in numberings:
            self.verdict = self.verdict._replace(numbering=numbering)
            results.append(self._per_token(self._outputs(tokens, mask.long(), ways=()))[mask])
            errors[numbering] = torch.inf if numbering is None else _distance(results[-1], results[0])
            if errors[numbering] == 0:
                break
        fits = [x for x in errors if errors[x] <= min(4 * min(errors.values()), self.tolerance)]
        self.verdict = self.verdict._replace(numbering=fits[0] if fits else None)

    def _find_loss(self, tokens: Tensor) -> None:
        """A loss that shifts its labels makes nothing of the first."""
        ones, labels = torch.ones_like(tokens), torch.zeros_like(tokens)
        if "labels" in inspect.signature(self.stock).parameters or not self.verdict.builds_masks:
            first = _tensors(self._forward(tokens, ones, labels=labels.masked_fill(self.index > 0, IGNORED)))
            self.verdict = self.verdict._replace(shifts_labels=not next(x for x in first if not x.dim()) > 0)
            loss, logits = _tensors(self._forward(tokens, ones, labels=labels))[:2]
            plain = cross_entropy(logits[0, :-1].float().to(self.device), labels[0, 1:])
            is_plain = hasattr(self.model, "loss_function") and _distance(loss, plain) <= self.tolerance
            self.verdict = self.verdict._replace(has_plain_loss=is_plain)

    def _per_token(self, outputs: list[Tensor]) -> Tensor:
        return torch.cat([x.reshape(*self.ids.shape, -1) for x in outputs if x.shape[:2] == self.ids.shape], 2)

    def _outputs(self, tokens: Tensor, ids: Tensor, **options: Any) -> list[Tensor]:
        return [x.to(self.device) for x in _tensors(self._forward(tokens, ids, **options)) if x.shape[:1] == (1,)]

    def _forward(self, tokens: Tensor, ids: Tensor, poison: Any = None, ways: Any = None, **inputs: Any) -> Any:
        ways, (_, samples, lengths) = self.ways if ways is None else ways, ids.unique_consecutive(True, True)
        given = dict.fromkeys(BOUNDS, nn.functional.pad(lengths.cumsum(0), (1, 0)).int()) | {"seq_idx": samples.int()}
        given["position_ids"] = position_ids(ids, branch_ids=inputs.get("branch_ids"))
        inputs = {name: given[name] for name in ways} | inputs
        inputs |= {"output_router_logits": False} if self.verdict.routes else {}
        self.ids, self.poison, self.mask = ids, poison, (ids != 0).long() if ways else ids
        for module, training in self.modes.items():  # a whole model may ask for more inputs in training
            module.training = training and poison is not None and not isinstance(module, PreTrainedModel)
        return self.call(self.model, self.stock, {"input_ids": tokens.clone(), "attention_mask": self.mask, **inputs})

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Leaves modes, random numbers, running statistics, compiled code and autocast's casts as they were."""
        self.modes, self.poison = {x: x.training for x in self.model.modules()}, None
        gpus = {x.device for x in self.model.parameters() if x.is_cuda}
        with contextlib.ExitStack() as stack:
            for context in (_disable_current_modes, torch.no_grad, warnings.catch_warnings):
                stack.enter_context(context())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.random.fork_rng(list(gpus), device_type="cuda"))
            stack.callback(torch.clear_autocast_cache)
            warnings.simplefilter("ignore")
            for x in self.model.buffers():
                if x.numel() < 2**20 and not x.is_meta:  # the larger ones are weights and tables
                    stack.callback(lambda x, saved: torch.equal(x, saved) or x.data.copy_(saved), x, x.clone())
            for module, state in ((x, vars(x)) for x in self.modes):
                stack.callback(state.update, {name: state[name] for name in ("training", PROBE) if name in state})
                stack.callback(state.pop, PROBE)
                state[PROBE] = self
                if module in self.embeddings:
                    stack.enter_context(module.register_forward_hook(self))
            yield


def _tensors(output: Any) -> list[Tensor]:
    values = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    return [x for x in values if isinstance(x, Tensor) and x.is_floating_point()]


def _distance(found: Tensor, expected: Tensor) -> float:
    found, expected = (x.flatten().float().cpu() for x in (found, expected))
    kept = ~(expected.abs() > 1e9)  # not the logits of tokens that the model rules out
    return float((found - expected)[kept].norm() / expected[kept].norm().clamp_min(1e-30))
