"""Compiled window attention that trains its relative position table while the image grows from 16 to 256 windows."""

import torch
import torch.fx.experimental._config as shape_config
import torch.nn.functional as F

import attnmask

SIDE, HEADS, HEAD_SIZE = 16, 4, 16
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# Dynamo takes sizes that are equal in the first call, here 16 windows and a head size of 16, to be always equal.
shape_config.use_duck_shape = False


@torch.compile(dynamic=True, fullgraph=True)
def window_attention(q, k, v, table):
    return attnmask.attention(q, k, v, bias=attnmask.RelativeBias.window(table, (SIDE, SIDE)))


def with_sdpa(q, k, v, table):
    bias = attnmask.RelativeBias.window(table, (SIDE, SIDE)).to_dense()
    return F.scaled_dot_product_attention(q, k, v, bias)


# The table starts at zero and learns to imitate a teacher's.
teacher = torch.randn(HEADS, (2 * SIDE - 1) ** 2, device=device)
table = torch.zeros_like(teacher, requires_grad=True)
optimizer = torch.optim.Adam([table], lr=0.2)

losses = []
for step, windows in enumerate([16] * 6 + [64, 256]):
    q, k, v = (torch.randn(windows, HEADS, SIDE * SIDE, HEAD_SIZE, device=device) for _ in range(3))
    target = attnmask.attention(q, k, v, bias=attnmask.RelativeBias.window(teacher, (SIDE, SIDE)))
    with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
        loss = F.mse_loss(window_attention(q, k, v, table), target)
    optimizer.zero_grad()
    loss.backward()
    if windows == 16:  # SDPA keeps a dense score matrix for each window, so check the small images only
        (wanted,) = torch.autograd.grad(F.mse_loss(with_sdpa(q, k, v, table), target), table)
        assert (table.grad - wanted).abs().max() < 1e-4 * wanted.abs().max()
    optimizer.step()
    losses.append(loss.item())
    print(f"{windows:3} windows: loss {losses[-1]:.5f}", flush=True)

assert losses[-1] < losses[0] / 2
print("One compilation served every image size, and the table's gradient matches SDPA's.")
