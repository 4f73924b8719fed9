"""Tiny random transformers models, and the comparisons that their tests share."""

import contextlib
import copy
import inspect

import pytest
import torch

import attnmask
from tests.integrations.stock import DEVICE, OpCounts, assert_same

transformers = pytest.importorskip("transformers")

VOCAB = 64
PACKED = torch.tensor([[1, 1, 1, 0, 0, 2, 2, 2, 2, 2, 3, 3, 3, 3], [0, 7, 7, 7, 7, 7, 7, 7, 7, 4, 4, 4, 0, 0]]).to(
    DEVICE
)
PADDED = torch.tensor([[1] * 14, [1] * 9 + [0] * 5, [0] * 3 + [1] * 11], device=DEVICE)

FLAT = torch.tensor([[1] * 3 + [2] * 6 + [3] + [4] * 4], device=DEVICE)


def causal_pairs(ids):
    return ((ids[:, :, None] == ids[:, None]) & (ids[:, None] != 0)).tril()[:, None]


def additive(pairs, hidden=-3e38):
    return torch.zeros(pairs.shape, device=DEVICE).masked_fill(~pairs, hidden)


def flattened(tokens, ids, **options):
    samples = [{"input_ids": tokens[ids == sample].tolist()} for sample in ids.unique()]
    batch = transformers.DataCollatorWithFlattening(**options)(samples)
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}


# Each way to say where the samples are: the ids that it can express, and the model's arguments.
WAYS = {
    "ids": (PACKED, lambda x, ids: {"attention_mask": ids}),
    "float ids": (PACKED, lambda x, ids: {"attention_mask": ids.float()}),
    "huge ids": (PACKED, lambda x, ids: {"attention_mask": ids * -(2**40)}),
    "positions": (FLAT, lambda x, ids: {"position_ids": attnmask.position_ids(ids)}),
    "positions, no cache": (FLAT, lambda x, ids: {"position_ids": attnmask.position_ids(ids), "use_cache": False}),
    "positions and ones": (
        FLAT,
        lambda x, ids: {"position_ids": attnmask.position_ids(ids), "attention_mask": ids.sign()},
    ),
    "positions and padding": (
        PACKED,
        lambda x, ids: {"position_ids": attnmask.position_ids(ids, pad_id=0), "attention_mask": ids != 0},
    ),
    "collator": (FLAT, flattened),
    "offsets": (FLAT, lambda x, ids: flattened(x, ids, return_position_ids=False, return_flash_attn_kwargs=True)),
    "seq_idx": (FLAT, lambda x, ids: flattened(x, ids, return_position_ids=False, return_seq_idx=True)),
    "seq_idx and padding": (PACKED, lambda x, ids: {"seq_idx": ids, "attention_mask": ids != 0}),
    "4D bool": (PACKED, lambda x, ids: {"attention_mask": causal_pairs(ids)}),
    "4D additive": (PACKED, lambda x, ids: {"attention_mask": additive(causal_pairs(ids))}),
    "4D of -1e4": (PACKED, lambda x, ids: {"attention_mask": additive(causal_pairs(ids), -1e4)}),
}


# Each size, and the names that configs have for it.
_SIZES = [
    (VOCAB, "vocab_size vocab_size_per_layer_input"),
    (32, "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size dim projection_dim hidden_dim"),
    (24, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size intermediate_size_mlp"),
    (24, "shared_expert_intermediate_size shared_intermediate_size"),
    (2, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_experts_per_tok"),
    (8, "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank num_mel_bins"),
    (
        4,
        "num_local_experts num_experts n_routed_experts sliding_window attention_chunk_size local_attention patch_size",
    ),
    (1, "n_group topk_group first_k_dense_replace"),
    (8, "image_size"),
    (64, "max_position_embeddings n_positions"),
    (1, "pad_token_id bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
]
_SIZE_OF = {name: size for size, names in _SIZES for name in names.split()}


def _shrunk(config):
    """The arguments for a tiny config of this class, with weights large enough for a wrong mask to show."""
    arguments = {name: _SIZE_OF[name] for name in vars(config) if name in _SIZE_OF}
    if "kv_lora_rank" in arguments:
        arguments["num_key_value_heads"] = 4
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif name == "initializer_range":
            arguments[name] = 0.2
        elif name == "rope_parameters" and ("mrope_section" in (value or ()) or "_vl" in config.model_type):
            arguments[name] = {**value, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        elif name == "layer_types" and value:
            arguments[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return arguments


def tiny_config(kind, **overrides):
    arguments = _shrunk(transformers.AutoConfig.for_model(kind))
    if kind == "t5":
        arguments["decoder_start_token_id"] = 1
    for name, value in overrides.items():
        arguments[name] = {**arguments.get(name, {}), **value} if isinstance(value, dict) else value
    return transformers.AutoConfig.for_model(kind, **arguments)


def tiny(kind, head="CausalLM", implementation="eager", **overrides):
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    return auto.from_config(tiny_config(kind, **overrides), attn_implementation=implementation).to(DEVICE).eval()


def tiny_pair(*args, **kwargs):
    """A stock eager model, and an enabled one with the same weights."""
    stock = tiny(*args, **kwargs)
    return stock, attnmask.enable(copy.deepcopy(stock))


def tokens_like(mask):
    return torch.randint(3, VOCAB - 4, mask.shape[:2], device=mask.device)


def cache_keyword(model):
    """transformers renamed `past_key_values` to `cache`."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def with_images(kind, mask, starts, **overrides):
    """A stock and an enabled multimodal model, and their inputs, with an image of 4 tokens at each (row, start)."""
    image_token = "image_token_id" if kind == "qwen2_vl" else "image_token_index"
    options = {
        "gemma3": {"mm_tokens_per_image": 4},
        "llava": {"vision_feature_layer": -1, "image_seq_length": 4},
        "qwen2_vl": {"vision_config": {"spatial_merge_size": 1, "temporal_patch_size": 1}},
    }.get(kind, {})
    stock, model = tiny_pair(kind, "ImageTextToText", **{image_token: VOCAB - 1, **options, **overrides})
    if kind == "gemma3":  # a fresh projector is all zeros
        for each in (stock, model):
            torch.manual_seed(0)
            torch.nn.init.normal_(each.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    tokens = tokens_like(mask)
    for row, start in starts:
        tokens[row, start : start + 4] = VOCAB - 1
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(len(starts), 3, 8, 8, device=DEVICE)}
    if kind == "gemma3":
        inputs["token_type_ids"] = (tokens == VOCAB - 1).long()
    return stock, model, inputs


@contextlib.contextmanager
def attnmask_runs(dense=False):
    with OpCounts() as ops:
        yield ops.counts
    assert ops.counts["_fwd"] > 0
    assert (ops.counts["_pack"] > 0) == dense


def results(model, out, loss):
    parameters = {name: x for name, x in model.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return {"out": out.detach(), "loss": loss.detach(), **dict(zip(parameters, gradients, strict=True))}


def assert_same_values(found, expected):
    assert_same({"out": found}, {"out": expected})


def run_apart(stock, input_ids, ids):
    """The logits of each sample run alone, at its place in the rows, and the mean loss over all their labels."""
    logits, loss, count = None, 0, 0
    for row, sample in sorted({(row, int(i)) for row, line in enumerate(ids) for i in line if i}):
        tokens = input_ids[row, ids[row] == sample]
        alone = stock(input_ids=tokens[None], attention_mask=torch.ones_like(tokens[None]), use_cache=False).logits[0]
        logits = alone.new_zeros(*ids.shape, alone.shape[-1]) if logits is None else logits
        logits[row, ids[row] == sample] = alone.detach()
        loss = loss + torch.nn.functional.cross_entropy(alone[:-1], tokens[1:], reduction="sum")
        count += len(tokens) - 1
    return logits, loss / count


def assert_as_apart(stock, model, output, input_ids, ids):
    logits, loss = run_apart(stock, input_ids, ids)
    assert_same(results(model, output.logits[ids != 0], output.loss), results(stock, logits[ids != 0], loss))
