import copy
import math

import pytest
import torch

import attnmask
from tests.integrations import stock
from tests.integrations.stock import DEVICE, assert_same, both_passes, check_switch

timm = pytest.importorskip("timm")

V1, V2 = "swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"
both_versions = pytest.mark.parametrize("name", [V1, V2])


def swin(name, **options):
    small = {"img_size": 64, "window_size": 4, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "num_classes": 5}
    return stock.randomized(timm.create_model(name, **{**small, "drop_path_rate": 0.0, **options}))


def on_images(height=64, width=64):
    images = torch.randn(3, 3, height, width, device=DEVICE)
    return lambda model: model(images.to(next(model.parameters()).dtype))


@both_versions
@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (64, 64)),
        ({"img_size": (56, 88), "window_size": (3, 5), "qkv_bias": False}, (56, 88)),  # padded, oblong windows
        ({"img_size": (16, 64)}, (16, 64)),  # shifted along one axis only
        ({"strict_img_size": False}, (40, 72)),
    ],
)
def test_swin_matches_stock(name, options, size):
    model = swin(name, **options)
    counts = check_switch(model, on_images(*size))
    assert counts["_fwd"] == counts["_bwd"] == 4
    assert not counts["_pack"]
    tables = [p for key, p in model.named_parameters() if "bias_table" in key or "cpb_mlp" in key]
    assert tables and all(table.grad.any() for table in tables)


def test_swin_v2_keeps_the_shift_mask_a_bias_at_its_largest_logit_scale():
    from timm.models.swin_transformer_v2 import SwinTransformerV2Block

    block = SwinTransformerV2Block(8, (8, 8), num_heads=2, window_size=2, shift_size=1).to(DEVICE)
    torch.nn.init.constant_(block.attn.logit_scale, math.log(200))
    block.attn.qkv.weight.data[8:16] = -block.attn.qkv.weight.data[:8]  # each token shuns itself
    x = torch.randn(2, 8, 8, 8, device=DEVICE)
    hiding = copy.deepcopy(block)
    hiding.attn_mask *= 1e4
    assert (hiding(x) - block(x)).abs().max() > 0.1
    check_switch(block, lambda model: model(x))


def test_swin_v2_with_a_separate_qkv_bias():
    model = swin(V2)
    for block in model.layers[0].blocks:
        block.attn.qkv_bias_separate = True
    check_switch(model, on_images())


def test_a_mask_given_to_the_attention_module_is_used_as_it_is():
    attention = swin(V1).layers[0].blocks[1].attn
    x, mask = torch.randn(6, 16, 16, device=DEVICE), torch.randn(3, 16, 16, device=DEVICE)
    check_switch(attention, lambda model: model(x, mask))


@both_versions
def test_a_new_input_size_holds_while_enabled_and_after(name):
    model = swin(name)
    reference, run = copy.deepcopy(model), on_images(96, 96)
    attnmask.enable(model)
    for resized in (model, reference):
        resized.set_input_size(img_size=(96, 96), window_size=(6, 6))
    expected = both_passes(reference, run)
    assert_same(both_passes(model, run), expected)
    assert_same(both_passes(attnmask.disable(model), run), expected)


@both_versions
def test_attention_dropout_applies_in_training_only(name):
    model, run = swin(name, attn_drop_rate=0.5).eval(), on_images()
    check_switch(model, run)
    attnmask.enable(model).train()
    assert (run(model) - run(model)).abs().max() > 1e-3


@both_versions
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(name, autocast):
    model, run = swin(name), on_images()
    exact = both_passes(copy.deepcopy(model).double(), run)
    if autocast:
        run = torch.autocast(DEVICE, torch.bfloat16)(run)
    else:
        model.bfloat16()
    expected = both_passes(model, run)
    stock.assert_as_accurate(both_passes(attnmask.enable(model), run), expected, exact)


@both_versions
def test_gradient_checkpointing(name):
    model = swin(name)
    model.set_grad_checkpointing()
    assert check_switch(model, on_images())["_fwd"] == 8


@both_versions
def test_copies(name):
    stock.check_copies(swin(name), on_images())


def test_a_data_parallel_replica_uses_its_own_weights():
    attention = attnmask.enable(swin(V1)).layers[0].blocks[0].attn
    replica = attention._replicate_for_data_parallel()
    replica.relative_position_bias_table = torch.randn_like(attention.relative_position_bias_table).requires_grad_()
    x = torch.randn(6, 16, 16, device=DEVICE)
    assert stock.forward_calls(replica, lambda model: model(x).sum().backward()) == 1
    assert replica.relative_position_bias_table.grad.any() and attention.relative_position_bias_table.grad is None


@pytest.mark.parametrize("name", [V1, pytest.param(V2, marks=pytest.mark.slow)])
def test_compiles_whole(name):
    model, run = swin(name, depths=(2,), num_heads=(2,), strict_img_size=False), on_images()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    stock.check_compiled(model, run, lambda model: run(compiled))


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "beit_base_patch16_224", "eva02_tiny_patch14_224"])
def test_models_that_call_sdpa(name):
    model = timm.create_model(name, img_size=64, patch_size=16, embed_dim=32, depth=2, num_heads=2, num_classes=5)
    assert check_switch(stock.randomized(model).eval(), on_images())["_fwd"] == 2


def test_a_model_without_attention_is_refused():
    with pytest.raises(ValueError, match="no attention"):
        attnmask.enable(timm.create_model("test_resnet"))


def test_a_hooked_module_is_refused_and_left_whole():
    hooks = pytest.importorskip("accelerate.hooks")
    model = swin(V1)
    hooks.add_hook_to_module(model.layers[1].blocks[0].attn, hooks.ModelHook())
    with pytest.raises(ValueError, match="before offloading"):
        attnmask.enable(model)
    assert not stock.forward_calls(model, on_images())


@pytest.mark.slow
def test_example():
    stock.run_example("swin_timm.py")
