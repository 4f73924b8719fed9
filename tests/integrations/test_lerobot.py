import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import attnmask
from tests.integrations import stock
from tests.integrations.stock import DEVICE, assert_same, both_passes, check_switch

pytest.importorskip("lerobot")

from lerobot.policies.common.vla_utils import make_att_2d_masks
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.policies.smolvla import modeling_smolvla, smolvlm_with_expert
from transformers import SmolVLMConfig

from examples.pi0_lerobot import FEATURES, random_batch, shrunk

PI = {"pi0": (modeling_pi0, modeling_pi0.PI0Policy), "pi05": (modeling_pi05, modeling_pi05.PI05Policy)}
STEPS = 3
SMALL = {"device": DEVICE, "chunk_size": 5, "n_action_steps": 5, "tokenizer_max_length": 9}
every_policy = pytest.mark.parametrize("name", [*PI, "smolvla"])
pi_policies = pytest.mark.parametrize("name", PI)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    vlm = tmp_path_factory.mktemp("smolvlm")
    layers = {"intermediate_size": 32, "num_hidden_layers": 2}
    text = {"hidden_size": 120, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 8, "vocab_size": 100}
    vision = {"hidden_size": 16, "num_attention_heads": 2, "image_size": 64, "patch_size": 8, "num_hidden_layers": 1}
    SmolVLMConfig(text_config=layers | text, vision_config=layers | vision, pad_token_id=0).save_pretrained(vlm)
    # SmolVLA reads two token ids from a tokenizer, which would have to be downloaded.
    processor = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=1, global_image_token_id=2))

    def build(name, **options):
        options = {**copy.deepcopy(FEATURES), **SMALL, **options}
        if name == "smolvla":
            sizes = {"resize_imgs_with_padding": (64, 64), "num_steps": STEPS, "empty_cameras": 1}
            config = modeling_smolvla.SmolVLAConfig(vlm_model_name=str(vlm), **sizes, **options)
            with mock.patch.object(smolvlm_with_expert.AutoProcessor, "from_pretrained", return_value=processor):
                return stock.randomized(modeling_smolvla.SmolVLAPolicy(config))
        modeling, policy = PI[name]
        with shrunk(modeling, head_dim=16):
            config = policy.config_class(image_resolution=(42, 42), num_inference_steps=STEPS, **options)
            return stock.randomized(policy(config))

    return build


def training(policy):
    batch = random_batch(policy.config)
    return lambda policy: policy.train()(batch, reduction="none")[0]


def denoising(policy, **options):
    batch = random_batch(policy.config)
    return lambda policy: policy.predict_action_chunk(batch, **options)


@pi_policies
def test_pi_training_plans_one_mask_from_rules(build, name):
    policy = build(name)
    counts = check_switch(policy, training(policy))
    assert counts["_fwd"] == 2 + 2  # two cameras, two joint layers
    assert (counts["_plan"], counts["_pack"]) == (1, 0)


@pi_policies
def test_pi_denoising_plans_one_mask_a_step(build, name):
    policy = build(name)
    counts = check_switch(policy, denoising(policy))
    assert counts["_fwd"] == 1 + 2 * (1 + STEPS)
    assert (counts["_plan"], counts["_pack"]) == (1 + STEPS, 0)


@pytest.mark.parametrize("run", [training, denoising])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_mode": "self_attn", "train_expert_only": False, "freeze_vision_encoder": False},
        {"self_attn_every_n_layers": -1, "prefix_length": 60, "add_image_special_tokens": True},
    ],
)
def test_smolvla(build, options, run):
    policy = build("smolvla", **options)
    assert not check_switch(policy, run(policy))["_pack"]


@pytest.mark.parametrize("option", ["knowledge_insulation", "fp32_joint_attention"])
def test_pi05_options(build, option):
    policy = build("pi05", gradient_checkpointing=True)
    setattr(policy.model.paligemma_with_expert, option, True)
    assert not check_switch(policy, training(policy))["_pack"]


@every_policy
def test_real_time_chunking(build, name):
    policy = build(name, rtc_config=RTCConfig(enabled=True, execution_horizon=3))
    run = denoising(policy, inference_delay=1, prev_chunk_left_over=torch.randn(2, 3, 32, device=DEVICE))
    expected = both_passes(policy, run)
    assert_same(both_passes(attnmask.enable(policy), run), expected)


@pi_policies
def test_gradient_checkpointing_recomputes_with_attnmask(build, name):
    policy = build(name, gradient_checkpointing=True)
    counts = check_switch(policy, training(policy))
    assert counts["_fwd"] > 2 * 4 and counts["_plan"] == 1


@every_policy
def test_bf16(build, name):
    policy = build(name)
    train = training(policy)

    def run(policy):
        """The predicted velocities: a loss is too few numbers to compare errors by."""
        velocities = []
        with policy.model.action_out_proj.register_forward_hook(lambda module, args, out: velocities.append(out)):
            train(policy)
        return velocities[0]

    exact = both_passes(policy, run)
    if name == "smolvla":
        policy.model.vlm_with_expert.vlm.bfloat16()  # as pretrained weights are loaded, beside an fp32 expert
    else:
        policy.model.paligemma_with_expert.to_bfloat16_for_selected_params(torch.bfloat16)
    expected = both_passes(policy, run)
    stock.assert_as_accurate(both_passes(attnmask.enable(policy), run), expected, exact)
    assert denoising(policy)(policy).isfinite().all()


@pi_policies
@pytest.mark.parametrize("streams", [(0, 1), (0,)])
@pytest.mark.parametrize("masked", [True, False])
def test_the_backbone_takes_any_tensor_mask(build, name, streams, masked):
    backbone = build(name).model.paligemma_with_expert
    length = 7 * len(streams)
    embeddings = [torch.randn(2, 7, 32, device=DEVICE) if stream in streams else None for stream in (0, 1)]
    mask = torch.randn(2, 1, length, length, device=DEVICE)
    mask[..., 3] = -2.3819763e38
    inputs = {
        "attention_mask": mask if masked else None,
        "position_ids": torch.arange(length, device=DEVICE).expand(2, -1),
        "adarms_cond": [None, torch.randn(2, 32, device=DEVICE) if name == "pi05" else None],
    }
    check_switch(backbone, lambda model: model(inputs_embeds=embeddings, **inputs)[0][streams[-1]])


def test_a_subclass_that_edits_the_mask_is_followed(build):
    class Blinkered(modeling_pi05.PI05Pytorch):
        def _prepare_attention_masks_4d(self, att_2d_masks, dtype=None):
            return super()._prepare_attention_masks_4d(att_2d_masks.tril(), dtype)

    policy = build("pi05")
    policy.model.__class__ = Blinkered
    assert check_switch(policy, training(policy))["_pack"]


@pytest.mark.parametrize(
    "index", [(slice(None),) * 3, (slice(None), slice(8), slice(8)), (slice(None), slice(-4, None), slice(8))]
)
def test_rules_equal_lerobots_tensor(index):
    from attnmask.integrations.lerobot import _Blocks

    valid, starts = torch.rand(16, 12, device=DEVICE) < 0.7, (torch.rand(16, 12, device=DEVICE) < 0.3).float()
    assert torch.equal(_Blocks(valid, starts)[index].plan().to_dense()[:, 0], make_att_2d_masks(valid, starts)[index])


def test_attention_weights_are_refused(build):
    gemma = attnmask.enable(build("pi0")).model.paligemma_with_expert.paligemma.model.language_model
    with pytest.raises(ValueError, match="output_attentions"):
        gemma(inputs_embeds=torch.randn(1, 4, 32, device=DEVICE), output_attentions=True)


@every_policy
def test_copies(build, name):
    policy = build(name)
    # lerobot's own Gemma layers cannot be pickled.
    stock.check_copies(
        policy, training(policy), [copy.deepcopy, stock.pickled] if name == "smolvla" else [copy.deepcopy]
    )


@pytest.mark.slow
@every_policy
@pytest.mark.parametrize("mode", [training, denoising])
def test_compile_model(build, name, mode):
    """lerobot compiles the policy's methods as it builds it, before `enable` can be called."""
    compile = torch.compile
    options = {} if name == "smolvla" else {"gradient_checkpointing": True}
    eager = build(name, **options)
    run = mode(eager)
    expected = both_passes(eager, run)
    torch._dynamo.reset()
    with mock.patch("torch.compile", lambda function, mode: compile(function, backend="aot_eager", fullgraph=True)):
        policy = attnmask.enable(build(name, compile_model=True, **options))
    policy.load_state_dict(eager.state_dict())
    assert_same(both_passes(policy, run), expected)
    with stock.profiled_counts() as counts:
        run(policy)
    assert counts["_fwd"] and not counts["_pack"]


@pytest.mark.slow
def test_example():
    stock.run_example("pi0_lerobot.py")
