"""lerobot's pi0 on 611 tokens, with a missing camera and a short prompt: a training step, then the denoising loop.

Needs the `lerobot` extra. To fit a CPU, the policy is shrunk to two random layers; a real one, from
`PI0Policy.from_pretrained(...)`, needs only the `attnmask.enable(policy)` line.
"""

from unittest import mock

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0.configuration_pi0 import PI0Config

import attnmask

FEATURES = {
    "input_features": {
        "observation.images.top": PolicyFeature(FeatureType.VISUAL, (3, 224, 224)),
        "observation.images.wrist": PolicyFeature(FeatureType.VISUAL, (3, 224, 224)),
        "observation.state": PolicyFeature(FeatureType.STATE, (6,)),
    },
    "output_features": {"action": PolicyFeature(FeatureType.ACTION, (6,))},
}


def shrunk(modeling, head_dim):
    """While this is open, the policies of lerobot's `modeling` module are built small. Its code is unchanged."""
    paligemma, expert = modeling.PaliGemmaForConditionalGenerationWithPiGemma, modeling.PiGemmaForCausalLM

    def small_paligemma(config):
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config.vision_config.update({**vision, "projection_dim": 32})
        config.text_config.vocab_size = 100
        return paligemma(config)

    def small_expert(config):
        config.vocab_size = 100
        return expert(config)

    return mock.patch.multiple(
        modeling,
        get_gemma_config=lambda variant: modeling.GemmaConfig(32, 2, 64, 8, 1, head_dim),
        PaliGemmaForConditionalGenerationWithPiGemma=small_paligemma,
        PiGemmaForCausalLM=small_expert,
    )


def random_batch(config):
    """Two samples without the wrist camera, whose prompts fill all and a third of their tokens."""
    prompt = config.tokenizer_max_length
    batch = {
        "observation.images.top": torch.rand(2, 3, 224, 224),
        "observation.state": torch.randn(2, 6),
        "observation.language.tokens": torch.randint(100, (2, prompt)),
        "observation.language.attention_mask": torch.arange(prompt) < torch.tensor([[prompt], [prompt // 3]]),
        "action": torch.randn(2, config.chunk_size, 6),
    }
    return {name: tensor.to(config.device) for name, tensor in batch.items()}


def train_and_act(policy, batch):
    torch.manual_seed(0)  # the same noise in each run
    loss, _ = policy.train()(batch)
    loss.backward()
    return loss.item(), policy.predict_action_chunk(batch)


if __name__ == "__main__":
    config = PI0Config(**FEATURES, device="cuda" if torch.cuda.is_available() else "cpu")
    with shrunk(modeling_pi0, head_dim=256):
        policy = modeling_pi0.PI0Policy(config)
    batch = random_batch(config)
    stock_loss, stock_actions = train_and_act(policy, batch)

    attnmask.enable(policy)
    loss, actions = train_and_act(policy, batch)

    difference = (actions - stock_actions).abs().max().item()
    print(f"loss {loss:.6f} (stock {stock_loss:.6f}); actions {list(actions.shape)} are off stock by {difference:.1e}")
    assert abs(loss - stock_loss) < 1e-4 and difference < 1e-4
