"""Whole-model steps with random weights: a model as its library ships it, against `attnmask.enable(model)`."""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import attnmask
from attnmask import reference
from attnmask.bench import masks
from attnmask.bench.trial import Contender, Trial, relative_error

# Rounding grows through the layers, and the stock model, which is the reference, rounds as much as ours.
_TOLERANCE = {torch.bfloat16: 0.15, torch.float32: 2e-3}
_NEW_TOKENS = 16
_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
_SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 1024}


class Setup(NamedTuple):
    model: nn.Module
    step: Callable[[Any], Tensor]  # from a model to its loss, or in inference to its logits


@dataclass(frozen=True)
class Model:
    build: Callable[["Model"], Setup]
    library: str
    title: str
    batch: int
    length: int
    train: bool = True
    small: bool = False

    @property
    def phases(self) -> tuple[str, ...]:
        return ("train",) if self.train else ("forward",)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.small else torch.bfloat16

    def describe(self) -> str:
        return f"{'narrow fp32' if self.small else 'bf16'} {self.title} [{self.batch},{self.length}]"

    def scaled_down(self) -> "Model":
        return replace(self, batch=min(self.batch, 2), length=min(self.length, 1024 // min(self.batch, 2)), small=True)

    def arena(self, device: torch.device) -> "ModelArena":
        return ModelArena(self, device)


class ModelArena:
    def __init__(self, workload: Model, device: torch.device) -> None:
        with device:
            self.model, self.step = workload.build(workload)
        self.model.to(workload.dtype)
        self.train, self.tolerance = workload.train, _TOLERANCE[workload.dtype]
        self.want = self._repeatable_results(self.model)

    def _run(self, model: nn.Module) -> list[Tensor]:
        result = self.step(model)
        if not self.train:
            return [result]
        gradients = torch.autograd.grad(result, list(model.parameters()), allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]

    def _repeatable_results(self, model: nn.Module) -> list[Tensor]:
        """With dropout off: the logits, or the start of every gradient."""
        results = self._run(model.eval())
        model.train(self.train)
        return [x.flatten()[: 2**20 if self.train else None].clone() for x in results]

    def trial(self, model: nn.Module, phase: str) -> Trial:
        def check() -> float:
            # The median, since a few gradients, such as that of the keys' bias, are nothing but rounding.
            pairs = zip(self._repeatable_results(model), self.want, strict=True)
            error = statistics.median(relative_error(*pair) for pair in pairs)
            self._run(model)  # compiles what dropout needs
            return error

        return Trial(lambda: self._run(model), check, runs_ahead=False)


def _stock(arena: ModelArena) -> nn.Module:
    return arena.model


def _enabled(arena: ModelArena) -> nn.Module:
    shared_weights = {id(weight): weight for weight in arena.model.parameters()}
    return attnmask.enable(copy.deepcopy(arena.model, shared_weights))


CONTENDERS: dict[str, Contender] = {"attnmask": _enabled, "stock": _stock}


def _transformer(m: Model, auto_class: str, model_type: str, **settings: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **settings)
    return getattr(transformers, auto_class).from_config(config, dtype=m.dtype)


def _decoder(m: Model, model_type: str, auto_class: str = "AutoModelForCausalLM", **settings: Any) -> Any:
    return _transformer(m, auto_class, model_type, **settings | _SPECIAL_TOKENS | (_SMALL if m.small else {}))


def _sizes(m: Model, layers: int, width: int, mlp: int, heads: int, kv_heads: int, dim: int) -> dict[str, Any]:
    fewer = kv_heads if m.small else 1
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "head_dim": dim}
    return shape | {"num_attention_heads": heads // fewer, "num_key_value_heads": kv_heads // fewer}


def _llama_1b(m: Model) -> Any:
    sizes = _sizes(m, layers=16, width=2048, mlp=8192, heads=32, kv_heads=8, dim=64)
    return _decoder(m, "llama", vocab_size=128256, tie_word_embeddings=True, max_position_embeddings=8192, **sizes)


def _packed_step(m: Model, model: Any) -> Setup:
    """Restarting positions without a cache: the one form of packing that stock transformers gets right."""
    positions = attnmask.position_ids(masks.packed(150)(m.batch, m.length, m.length)["segment_ids"])
    tokens = torch.randint(1, model.config.vocab_size, positions.shape)
    labels = tokens.masked_fill(positions == 0, -100)
    return Setup(model, lambda model: model(tokens, position_ids=positions, labels=labels, use_cache=False).loss)


def _llama_packed(m: Model) -> Setup:
    return _packed_step(m, _llama_1b(m))


def _llama_generate(m: Model) -> Setup:
    model = _llama_1b(m)
    present = masks.left_padded(m.batch, m.length, m.length)["segment_ids"]
    prompts = torch.randint(1, model.config.vocab_size, present.shape) * present

    def repeat_last_token(tokens: Tensor, scores: Tensor) -> Tensor:
        """Rounding would otherwise send two models down different texts."""
        return torch.zeros_like(scores).scatter_(1, tokens[:, -1:], 1.0)

    options = {"max_new_tokens": _NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}

    def step(model: Any) -> Tensor:
        run = model.generate(prompts, attention_mask=present, logits_processor=[repeat_last_token], **options)
        return torch.stack(run.logits)

    return Setup(model, step)


def _pi0(m: Model) -> Setup:
    """pi0's backbone, Gemma 2B, under pi0's mask in the 4D form that the stock model needs."""
    sizes = _sizes(m, layers=18, width=2048, mlp=16384, heads=8, kv_heads=1, dim=256)
    model = _decoder(m, "gemma", "AutoModel", vocab_size=1024, **sizes)
    rules = masks.pi0(m.batch, m.length, m.length)
    present = rules["segment_ids"][:, :, None]
    # A padded token sees itself: SDPA's kernels differ on a row that sees nothing.
    mask = reference.allowed(m.length, m.length, present.device, **rules) | torch.eye(m.length, dtype=torch.bool)
    embeddings, target = torch.randn(2, m.batch, m.length, model.config.hidden_size, dtype=m.dtype)

    def step(model: Any) -> Tensor:
        hidden = model(inputs_embeds=embeddings, attention_mask=mask, use_cache=False).last_hidden_state
        return ((hidden - target) * present).float().square().mean()

    return Setup(model, step)


def _swin(m: Model) -> Setup:
    import timm

    narrow: dict[str, Any] = {"embed_dim": 32, "num_heads": (1, 2, 4, 8), "depths": (2, 2, 2, 2)} if m.small else {}
    model = timm.create_model("swin_tiny_patch4_window7_224", **narrow)
    images, labels = torch.randn(m.batch, 3, m.length, m.length, dtype=m.dtype), torch.randint(1000, (m.batch,))
    return Setup(model, lambda model: nn.functional.cross_entropy(model(images).float(), labels))


def _gpt2(m: Model) -> Setup:
    narrow = {"n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 1024} if m.small else {}
    return _packed_step(m, _transformer(m, "AutoModelForCausalLM", "gpt2", **_SPECIAL_TOKENS, **narrow))


def _gemma2(m: Model) -> Setup:
    """Stock runs eager attention here, since its SDPA path leaves the softcap out."""
    sizes = _sizes(m, layers=4, width=2304, mlp=9216, heads=8, kv_heads=4, dim=256)
    return _packed_step(m, _decoder(m, "gemma2", vocab_size=32000, attn_implementation="eager", **sizes))


def _gpt_oss(m: Model) -> Setup:
    """With two experts, both always chosen, so that rounding cannot change the routing."""
    sizes = _sizes(m, layers=4, width=2880, mlp=2880, heads=64, kv_heads=8, dim=64)
    model = _decoder(m, "gpt_oss", vocab_size=32000, num_local_experts=2, num_experts_per_tok=2, **sizes)
    tokens = torch.randint(1, model.config.vocab_size, (m.batch, m.length))
    return Setup(model, lambda model: model(tokens, labels=tokens, use_cache=False).loss)


def _t5(m: Model) -> Setup:
    sizes = {"num_layers": 2, "d_model": 128, "d_ff": 256, "num_heads": 2, "vocab_size": 1024} if m.small else {}
    model = _transformer(m, "AutoModelForSeq2SeqLM", "t5", decoder_start_token_id=0, **sizes)
    present = masks.padded_text()(m.batch, m.length, m.length)["key_mask"]
    tokens, labels = (torch.randint(2, model.config.vocab_size, (m.batch, n)) for n in (m.length, m.length // 4))
    return Setup(model, lambda model: model(tokens, attention_mask=present, labels=labels, use_cache=False).loss)


MODELS = {
    "llama-packed": Model(_llama_packed, "transformers", "Llama 1B, packed", 1, 8192),
    "llama-generate": Model(_llama_generate, "transformers", "Llama 1B, left-padded", 16, 2048, train=False),
    "gemma-pi0": Model(_pi0, "transformers", "Gemma 2B, pi0's mask", 16, 611),
    "swin-t": Model(_swin, "timm", "Swin-T", 128, 224),
    "gpt2-dropout": Model(_gpt2, "transformers", "GPT-2, packed", 16, 1024),
    "gemma2-softcap": Model(_gemma2, "transformers", "Gemma 2, 4 layers, packed", 2, 4096),
    "gpt-oss-sinks": Model(_gpt_oss, "transformers", "GPT-OSS, 4 layers", 2, 2048),
    "t5-small": Model(_t5, "transformers", "T5-small, padded", 16, 999),
}
