"""`enable` on torch's own layers and on models that call SDPA, against the same models left stock."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import attnmask
from tests.integrations import stock
from tests.integrations.stock import DEVICE, assert_same, both_passes, check_switch, forward_calls

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|Support for mismatched)")
WIDTH, HEADS = 16, 4


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def padding(length, *lengths):
    return torch.arange(length, device=DEVICE) >= torch.tensor(lengths, device=DEVICE)[:, None]


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length, DEVICE)


def random_call(rng):
    """A module and its arguments, with any layout and any kinds of mask."""
    options = {name: rng.random() < 0.3 for name in ("add_bias_kv", "add_zero_attn")}
    options |= {name: rng.random() < 0.6 for name in ("bias", "batch_first")}
    cross, batch = rng.random() < 0.5, rng.choice([None, 3, 3])
    kdim, vdim = rng.choice([(WIDTH, WIDTH), (6, 10)]) if cross else (WIDTH, WIDTH)
    module = stock.randomized(nn.MultiheadAttention(WIDTH, HEADS, kdim=kdim, vdim=vdim, **options))

    def tokens(length, width):
        return randn(length, width) if batch is None else randn(batch, length, width).movedim(0, 1 - module.batch_first)

    def random_mask(*shape):
        hidden = (randn(*shape) > 0.5).index_fill(-1, torch.tensor([0], device=DEVICE), False)
        return rng.choice([None, hidden, hidden, randn(*shape).masked_fill(hidden, -torch.inf)])

    q, kv_len = tokens(5, WIDTH), 7 if cross else 5
    keywords = {
        "key_padding_mask": random_mask(*(batch,) * bool(batch), kv_len),
        "attn_mask": random_mask(*rng.choice([(), ((batch or 1) * HEADS,)]), 5, kv_len),
    }
    if rng.random() < 0.25:
        keywords |= {"is_causal": True, "attn_mask": torch.ones(5, kv_len, device=DEVICE).triu(1).bool()}
    return module, (q, tokens(7, kdim), tokens(7, vdim)) if cross else (q, q, q), keywords


@pytest.mark.parametrize("seed", range(40))
def test_multihead_attention(seed):
    module, qkv, keywords = random_call(random.Random(seed))
    check_switch(module, lambda module: module(*qkv, need_weights=False, **keywords)[0])


class Functional(nn.Module):
    """Calls the functional form, as CLIP's pooling does."""

    def __init__(self, module):
        super().__init__()
        self.weights, self.source = nn.ParameterList(module.parameters()), [module]

    def forward(self, qkv, **keywords):
        (m,) = self.source
        qkv = [x.movedim(0, 1) if m.batch_first and x.dim() == 3 else x for x in qkv]
        names = "q_proj_weight", "k_proj_weight", "v_proj_weight"
        keywords |= {name: getattr(m, name) for name in names} | {"use_separate_proj_weight": m.in_proj_weight is None}
        weights = m.in_proj_weight, m.in_proj_bias, m.bias_k, m.bias_v, m.add_zero_attn, 0.5, *m.out_proj.parameters()
        return functional.multi_head_attention_forward(*qkv, WIDTH, HEADS, *(*weights, None)[:8], False, **keywords)


@pytest.mark.parametrize("seed", range(10))
def test_the_functional_form(seed):
    module, qkv, keywords = random_call(random.Random(seed))
    if module.bias_k is None:
        shape = (qkv[1][..., 0].numel() * HEADS, WIDTH // HEADS)
        kv_len = qkv[1].shape[module.batch_first and qkv[1].dim() == 3]
        keywords |= {"static_k": randn(*shape).unflatten(0, (-1, kv_len))}
    model = Functional(module)
    check_switch(model, lambda model: model(qkv, need_weights=False, **keywords)[0])
    wanted = model(qkv, **keywords)
    torch.testing.assert_close(attnmask.enable(model)(qkv, **keywords), wanted)


@pytest.mark.parametrize("average", [False, True])
def test_weights_are_returned_as_by_stock(average):
    module, x = stock.randomized(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)), randn(2, 5, WIDTH)
    wanted = module(x, x, x, attn_mask=causal(5), average_attn_weights=average)
    attnmask.enable(module)
    for mask in (causal(5), attnmask.Mask(causal=True, kv_len=5, device=DEVICE)):
        torch.testing.assert_close(module(x, x, x, attn_mask=mask, average_attn_weights=average), wanted)


def test_dropout_applies_in_training_only():
    module, x = (
        attnmask.enable(nn.MultiheadAttention(WIDTH, HEADS, dropout=1.0, bias=False).to(DEVICE)),
        randn(5, WIDTH),
    )
    assert not module(x, x, x, need_weights=False)[0].any()
    assert module.eval()(x, x, x, need_weights=False)[0].all()


def transformer(**options):
    return stock.randomized(nn.Transformer(WIDTH, HEADS, 2, 2, 24, dropout=0.0, **options))


MASKS = {
    "none": dict,
    "padding": lambda: {"src_key_padding_mask": padding(7, 7, 3), "memory_key_padding_mask": padding(7, 7, 3)},
    "causal, detected": lambda: {
        "tgt_mask": causal(5),
        "tgt_key_padding_mask": padding(5, 2, 5),
        "src_mask": causal(7) < 0,
    },
    "causal, hinted": lambda: {"tgt_mask": causal(5), "tgt_is_causal": True},
    "a hint that padding overrules": lambda: {
        "tgt_mask": (causal(5) < 0) | (causal(5) < 0).T.tril(-3),
        "tgt_is_causal": True,
        "tgt_key_padding_mask": padding(5, 4, 5),
    },
    "pairs": lambda: {"src_mask": (randn(2 * HEADS, 7, 7) > 0).triu(1), "memory_mask": (randn(5, 7) > 0).triu(1)},
    "biases": lambda: {"src_mask": randn(7, 7), "src_key_padding_mask": randn(2, 7), "memory_mask": randn(5, 7)},
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_transformer(masks, batch_first):
    src, tgt = (randn(2, length, WIDTH).movedim(0, 1 - batch_first) for length in (7, 5))
    keywords = MASKS[masks]()
    counts = check_switch(
        transformer(batch_first=batch_first, norm_first=batch_first), lambda m: m(src, tgt, **keywords)
    )
    assert counts["_fwd"] == 6
    if masks != "biases":  # each mask is planned once for all layers, and one that holds a triangle as a rule
        assert counts["_plan"] <= 2 and counts["_trace"] == {"pairs": 2, "a hint that padding overrules": 1}.get(
            masks, 0
        )


class OwnLayer(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        assert src_key_padding_mask is None or src_key_padding_mask.is_floating_point()  # as torch hands it on
        return 2 * super().forward(src, src_mask, src_key_padding_mask, is_causal)


@pytest.mark.parametrize("layer", [nn.TransformerEncoderLayer, OwnLayer])
@pytest.mark.parametrize("hidden", ["none", "right", "left"])
def test_the_inference_fast_path_is_served_and_its_zeros_are_kept(layer, hidden):
    model = nn.TransformerEncoder(layer(WIDTH, HEADS, 24, batch_first=True), 2, nn.LayerNorm(WIDTH))
    x, pads = randn(3, 7, WIDTH), {"none": None, "right": padding(7, 6, 1, 4), "left": padding(7, 6, 1, 4).flip(1)}
    run = torch.no_grad()(lambda model: model(x, src_key_padding_mask=pads[hidden]))
    assert check_switch(stock.randomized(model).eval(), run)["_fwd"] == 2


def test_nested_input():
    layer = stock.randomized(nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=True)).eval()
    x = torch.nested.nested_tensor([randn(3, WIDTH), randn(5, WIDTH)])
    check_switch(layer, torch.no_grad()(lambda layer: torch.cat(layer(x).unbind())))


def test_a_hook_that_asks_for_the_weights_gets_them():
    model, x, seen = transformer(batch_first=True).encoder, randn(2, 7, WIDTH), []
    module = model.layers[0].self_attn
    module.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"need_weights": True}), with_kwargs=True)
    module.register_forward_hook(lambda _, args, out: seen.append(out[1]))
    outs = [switch(model)(x, causal(7), padding(7, 7, 3)) for switch in (attnmask.disable, attnmask.enable)]
    torch.testing.assert_close((outs[1], seen[1]), (outs[0], seen[0]))


def test_a_mask_packs_rows_through_the_stacks():
    model, (src, tgt) = transformer(batch_first=True), randn(2, 1, 7, WIDTH)
    wanted = [
        model(src[:, part], tgt[:, part], tgt_mask=causal(length)) for part, length in ((slice(3), 3), (slice(3, 7), 4))
    ]
    ids = torch.tensor([[1, 1, 1, 2, 2, 2, 2]], device=DEVICE)
    both_ways, one_way = (attnmask.Mask(segment_ids=ids, causal=causal) for causal in (False, True))
    found = attnmask.enable(model)(src, tgt, src_mask=both_ways, tgt_mask=one_way, memory_mask=both_ways)
    torch.testing.assert_close(found, torch.cat(wanted, 1))
    with pytest.raises(ValueError, match="Give it key_mask="):
        model.encoder(src, both_ways, ids == 0)


def test_masks_that_do_not_fit():
    model, x = attnmask.enable(transformer().encoder), randn(7, 2, WIDTH)
    with pytest.raises(ValueError, match=r"attn_mask must be \[7, 7\] or \[8, 7, 7\], got shape \[5, 5\]"):
        model(x, causal(5))
    with pytest.raises(ValueError, match=r"key_padding_mask must be \[2, 7\]"):
        model(x, src_key_padding_mask=padding(7, 7, 3).T)
    with pytest.raises(TypeError, match="must be bool or floating"):
        model(x, src_key_padding_mask=padding(7, 7, 3).long())


class Direct(nn.Module):
    """A nanoGPT's attention."""

    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.qkv, self.dropout_p = nn.Linear(WIDTH, 3 * WIDTH), dropout_p

    def heads(self, x):
        return self.qkv(x).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()

    def forward(self, x):
        out = torch.nn.functional.scaled_dot_product_attention(*self.heads(x), dropout_p=self.dropout_p, is_causal=True)
        return out.transpose(1, 2).reshape(x.shape)


ALIAS = functional.scaled_dot_product_attention


@torch.enable_grad()
def helper(qkv, dropout_p=0.0):
    return ALIAS(*qkv, dropout_p=dropout_p)


class ThroughHelper(Direct):
    def forward(self, x):
        return helper(self.heads(x))


class ThroughAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.kernel = nn.Linear(WIDTH, WIDTH), functools.partial(ALIAS, scale=0.3)

    def forward(self, x):
        return self.kernel(self.qkv(x), x, x)


KERNELS = {"sdpa": ALIAS}


class Backend:
    def run(self, qkv):
        return KERNELS["sdpa"](*qkv)


class ThroughBoundMethodAndObject(nn.Module):
    def __init__(self):
        super().__init__()
        self.backend, self.chosen = Backend(), self.fused

    def fused(self, x):
        return self.backend.run((x, x, x))

    def forward(self, x):
        return self.chosen(x)


class CheckpointsAMethod(Direct):
    def attend(self, x):
        return helper(self.heads(x), self.dropout_p)

    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False)


class CheckpointsAHelper(nn.Module):
    def forward(self, x):
        return checkpoint(helper, (x, x, x), 0.5, use_reentrant=False)


class OverMultihead(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, HEADS)

    def forward(self, x):
        return super().forward(x, x, x.flip(0), need_weights=False)[0] + ALIAS(x, x, x)


@pytest.mark.parametrize(
    "cls", [Direct, ThroughHelper, ThroughAttribute, ThroughBoundMethodAndObject, CheckpointsAMethod, OverMultihead]
)
def test_modules_that_call_sdpa(cls):
    x = randn(2, 6, WIDTH)
    check_switch(stock.randomized(nn.Sequential(nn.LayerNorm(WIDTH), cls())), lambda model: model(x))


def test_a_checkpoint_recomputes_the_same_dropout():
    model, x = attnmask.enable(stock.randomized(CheckpointsAMethod(0.5))), randn(2, 6, WIDTH)
    assert_same(both_passes(model, lambda model: model(x)), both_passes(model, lambda model: model.attend(x)))


@pytest.mark.parametrize("model", [nn.Linear(2, 2), CheckpointsAHelper()], ids=lambda model: type(model).__name__)
def test_a_model_with_nothing_that_can_be_switched(model):
    with pytest.raises(ValueError, match="holds no attention that attnmask can switch"):
        attnmask.enable(model)


def test_torchvisions_vit():
    models = pytest.importorskip("torchvision.models")
    model, x = (
        stock.randomized(models.VisionTransformer(16, 4, 2, HEADS, WIDTH, 24, num_classes=5)),
        randn(2, 3, 16, 16),
    )
    assert check_switch(model, lambda model: model(x))["_fwd"] == 2
    assert check_switch(model.eval(), torch.no_grad()(lambda model: model(x)))["_fwd"] == 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.over, self.transformer = Direct(), OverMultihead(), transformer(batch_first=True)

    def forward(self, x, hidden, future):
        x = self.over(self.block(x))
        return self.transformer(x, x, src_key_padding_mask=hidden, tgt_mask=future)


def mixed_inputs(length):
    return randn(2, length, WIDTH), padding(length, length, 3), causal(length) < 0


def test_copies_and_pickles():
    inputs = mixed_inputs(6)
    stock.check_copies(stock.randomized(Mixed()), lambda model: model(*inputs))


def test_one_graph_serves_all_lengths():
    model = stock.randomized(Mixed())
    bystander, counter = copy.deepcopy(model), CompileCounter()
    compiled = torch.compile(attnmask.enable(model), fullgraph=True, dynamic=True, backend=counter)
    for length in (35, 41):
        inputs = mixed_inputs(length)
        found = both_passes(model, lambda _, inputs=inputs: compiled(*inputs))
        assert_same(found, both_passes(bystander, lambda model, inputs=inputs: model(*inputs)))
    with stock.profiled_counts() as counts:
        compiled(*inputs)
    assert (counter.frame_count, counts["_fwd"]) == (1, 9)


def test_autocast():
    model, inputs = stock.randomized(Mixed()), mixed_inputs(6)
    exact = both_passes(copy.deepcopy(model).double(), lambda model: model(inputs[0].double(), *inputs[1:]))
    run = torch.autocast(DEVICE, torch.bfloat16)(lambda model: model(*inputs))
    theirs = both_passes(model, run)
    stock.assert_as_accurate(both_passes(attnmask.enable(model), run), theirs, exact)
    assert forward_calls(model, run) == 9
