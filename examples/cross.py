"""Cross-attention in bf16 from 350 queries to 700 keys. 700 is no multiple of 8, and nothing is padded."""

import torch

import attnmask
from attnmask import reference

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

q, k, v = (torch.randn(2, 8, length, 64, dtype=torch.bfloat16, device=device) for length in (350, 700, 700))
is_text = torch.arange(700, device=device) < torch.tensor([[700], [431]], device=device)
additive = torch.where(is_text, 0, -10000).to(torch.bfloat16)[:, None]  # [2, 1, 700], as diffusion models build it

results = {
    "the additive mask as a bias": attnmask.attention(q, k, v, bias=additive[:, None]),
    "key_mask, which also skips the hidden keys": attnmask.attention(q, k, v, key_mask=is_text),
}

truth, _ = reference.attention(q, k, v, is_text[:, None, None])
plain, _ = reference.attention(q, k, v, is_text[:, None, None], dtype=torch.bfloat16)
plain_error = (plain - truth).abs().max()
for name, out in results.items():
    error = (out - truth).abs().max()
    print(f"{name}: within {error:.1e} of fp64; plain PyTorch is within {plain_error:.1e}")
    assert error <= 2 * plain_error
