"""diffusers cross-attention with a bf16 mask over 700 keys, which xformers refuses as no multiple of 8.

Needs the `diffusers` extra.
"""

import torch
from diffusers.models.attention_processor import Attention

import attnmask

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = Attention(query_dim=256, heads=8, dim_head=64).to(device, torch.bfloat16)
image = torch.randn(2, 350, 256, device=device, dtype=torch.bfloat16)
text = torch.randn(2, 700, 256, device=device, dtype=torch.bfloat16)
mask = torch.zeros(2, 1, 700, device=device, dtype=torch.bfloat16)
mask[1, :, 413:] = -10000  # the second prompt is shorter
expected = layer(image, text, attention_mask=mask)

attnmask.enable(layer)  # in place of layer.set_use_memory_efficient_attention_xformers(True)
out = layer(image, text, attention_mask=mask)
out.sum().backward()

difference = (out - expected).abs().max().item()
print(f"output {list(out.shape)}, largest difference from stock diffusers {difference:.1e}")
assert difference < 2e-3
