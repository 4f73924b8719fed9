"""pi0's attention at its true length of 611: blocks of tokens, holes of padding, 8 query heads on 1 KV head."""

import torch

import attnmask
from attnmask import reference

IMAGE, PROMPT, ACTIONS = 256, 48, 50
PREFIX = 2 * IMAGE + PROMPT
LENGTH = PREFIX + 1 + ACTIONS
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

pad_masks = torch.ones(2, LENGTH, dtype=torch.bool, device=device)
pad_masks[0, IMAGE : 2 * IMAGE] = False  # a missing camera
pad_masks[:, 2 * IMAGE + 20 : PREFIX] = False  # a short prompt
att_masks = torch.zeros(2, LENGTH, device=device)
att_masks[:, [PREFIX, PREFIX + 1]] = 1  # the robot's state opens a block, and the actions open another

mask = attnmask.Mask(segment_ids=pad_masks, pad_id=0, block_starts=att_masks)

# The same mask, dense, as pi0 defines it.
block = att_masks.cumsum(1)
dense = ((block[:, None, :] <= block[:, :, None]) & pad_masks[:, None, :] & pad_masks[:, :, None])[:, None]
assert torch.equal(mask.to_dense(), dense)

for dtype in (torch.float32, torch.bfloat16):
    q, k, v = (torch.randn(2, heads, LENGTH, 256, dtype=dtype, device=device).requires_grad_() for heads in (8, 1, 1))
    grad_out = torch.randn_like(q)
    out = attnmask.attention(q, k, v, mask)
    found = out, *torch.autograd.grad(out, (q, k, v), grad_out)

    truth, _ = reference.attention(q, k, v, dense)
    wanted = truth, *torch.autograd.grad(truth, (q, k, v), grad_out.double())
    error = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(found, wanted, strict=True))
    print(f"{dtype}: output {list(out.shape)} and gradients are within {error:.1e} of fp64, relative to their largest")
    assert error < (1e-5 if dtype == torch.float32 else 2e-2)
    assert not out.transpose(1, 2)[~pad_masks].any(), "padding must give zeros"
