"""A compiled timm Swin whose image size, and so its number of windows, changes from step to step.

Needs the `timm` extra. The model has random weights and two stages, so that a CPU can run it.
"""

import copy

import timm
import torch

import attnmask

device = "cuda" if torch.cuda.is_available() else "cpu"
stock = timm.create_model(
    "swin_tiny_patch4_window7_224", depths=(2, 2), num_heads=(3, 6), strict_img_size=False, drop_path_rate=0.0
).to(device)

model = attnmask.enable(copy.deepcopy(stock))
compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")

for side in (112, 168):
    images = torch.randn(2, 3, side, side, device=device)
    gradients = []
    for run, owner in ((compiled, model), (stock, stock)):
        table = owner.layers[0].blocks[1].attn.relative_position_bias_table
        gradients += torch.autograd.grad(run(images).square().sum(), table)
    error = ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()
    print(f"{side} x {side} pixels, {2 * (side // 28) ** 2} windows: the table's gradient is off stock by {error:.1e}")
    assert error < 1e-2  # on a GPU, the patch embedding's convolution may use TF32
