"""Llava with a Phi text model continues from `past_key_values`: 8 new tokens after 222 cached ones.

Needs the `transformers` extra. The model is small and random.
"""

import torch
from transformers import CLIPVisionConfig, DynamicCache, LlavaConfig, LlavaForConditionalGeneration, PhiConfig

import attnmask

IMAGE_TOKEN, IMAGE_TOKENS, CACHED, NEW = 0, 196, 222, 8
device = "cuda" if torch.cuda.is_available() else "cpu"
small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
config = LlavaConfig(
    vision_config=CLIPVisionConfig(image_size=224, patch_size=16, **small),
    text_config=PhiConfig(vocab_size=1000, **small),
    image_token_index=IMAGE_TOKEN,
)
model = LlavaForConditionalGeneration(config).to(device).eval().requires_grad_(False)

image = torch.randn(1, 3, 224, 224, device=device)
input_ids = torch.randint(1, 1000, (1, CACHED + NEW), device=device)
input_ids[:, 5 : 5 + IMAGE_TOKENS] = IMAGE_TOKEN
attention_mask = torch.ones_like(input_ids)
prompt, question = input_ids.split([CACHED, NEW], dim=1)
expected = model(input_ids, pixel_values=image).logits[:, CACHED:]

attnmask.enable(model)
cache = DynamicCache(config=config)
model(prompt, pixel_values=image, attention_mask=attention_mask[:, :CACHED], past_key_values=cache)

try:  # stock transformers pads this mask with zeros, and so hides the newest 222 keys without a word
    model(question, attention_mask=torch.ones_like(question), past_key_values=cache)
except ValueError as error:
    print(f"A mask over the new tokens alone: {error}")
else:
    raise AssertionError("a mask shorter than the cache must be an error")

logits = model(question, attention_mask=attention_mask, past_key_values=cache).logits
difference = (logits - expected).abs().max().item()
print(f"A mask over all {CACHED + NEW}: largest difference from one stock pass {difference:.1e}")
assert difference < 1e-4
