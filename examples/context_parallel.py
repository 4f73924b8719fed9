"""One packed sequence, split among the ranks, gives the loss and gradients that one process would.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It uses one GPU for each rank, or the CPU. With 2 ranks the 8 heads are exchanged; with 3, keys are gathered.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn

import attnmask

DOCUMENTS = [700, 31, 1200, 72]
WIDTH, HEAD_SIZE, HEADS, KV_HEADS = 128, 16, 8, 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        self.out = nn.Linear(HEADS * HEAD_SIZE, WIDTH)

    def forward(self, x, mask, attention):
        q, k, v = self.qkv(x).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], 1)
        return x + self.out(attention(q, k, v, mask).transpose(1, 2).flatten(2))


def main():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # the ranks of a group load the same batch
    ids = torch.repeat_interleave(torch.tensor(DOCUMENTS))[None].to(device)
    x = torch.randn(1, sum(DOCUMENTS), WIDTH).to(device)
    layer = Layer().to(device)
    alone = copy.deepcopy(layer)
    mask = attnmask.Mask(segment_ids=ids, causal=True)  # for the whole sequence, on every rank

    shard = x.tensor_split(ranks, 1)[rank]
    loss = layer(shard, mask, attnmask.distributed.attention).square().sum() / x.numel()
    loss.backward()
    loss = loss.detach()
    for share in (loss, *(weight.grad for weight in layer.parameters())):
        dist.all_reduce(share)

    expected = alone(x, mask, attnmask.attention).square().mean()
    expected.backward()
    torch.testing.assert_close(loss, expected)
    for weight, same_weight in zip(layer.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, same_weight.grad)
    if rank == 0:
        print(f"{x.shape[1]} tokens on {ranks} ranks: the loss, {loss:.5f}, and all gradients match one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
