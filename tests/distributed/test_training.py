"""A tiny model gets the single-process gradients under each of torch's ways to parallelise it."""

import copy
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import attnmask
from tests.distributed.calls import assert_same
from tests.distributed.test_dtensor import whole

HEAD_SIZE, WIDTH, BATCH, LENGTH = 4, 8, 6, 11


class Layer(nn.Module):
    def __init__(self, sinks):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * HEAD_SIZE) for heads in (4, 2, 2))
        self.out = nn.Linear(4 * HEAD_SIZE, WIDTH)
        self.sinks = nn.Parameter(torch.randn(4)) if sinks else None
        self.attend = attnmask.attention

    def forward(self, x, mask):
        q, k, v = (linear(x).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        return x + self.out(self.attend(q, k, v, mask, sinks=self.sinks).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, sinks):
        super().__init__()
        self.layers = nn.ModuleList(Layer(sinks) for _ in range(2))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return x.square().sum()


def check_training(sizes, wrapper, dtensors=True):
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    alone = Model(sinks=dtensors).double()
    model = parallel = copy.deepcopy(alone)
    x, ids = torch.randn(BATCH, LENGTH, WIDTH, dtype=torch.float64), torch.randint(3, (BATCH, LENGTH)).sort().values
    alone(x, attnmask.Mask(segment_ids=ids, pad_id=0, causal=True)).backward()

    def part(tensor, name, axis):
        return tensor.tensor_split(sizes[name], axis)[mesh.get_local_rank(name)] if name in sizes else tensor

    replicas = mesh["dp"] if "tp" in sizes and "dp" in sizes else init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.layers:
        if "tp" in sizes:
            styles = {name: ColwiseParallel(use_local_output=not dtensors) for name in "qkv"}
            parallelize_module(layer, mesh["tp"], styles | {"out": RowwiseParallel()})
        if "cp" in sizes:
            layer.attend = functools.partial(attnmask.distributed.attention, group=mesh["cp"])
    if wrapper == "ddp":
        parallel = DistributedDataParallel(model)
    if wrapper == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module, mesh=replicas)
    mask = attnmask.Mask(segment_ids=part(ids, "dp", 0), pad_id=0, causal=True)
    loss = parallel(part(part(x, "dp", 0), "cp", 1), mask)
    (loss * replicas.size() if wrapper else loss).backward()  # both wrappers average the ranks' gradients
    for (name, actual), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert_same(whole(actual.grad), expected.grad, name)


@pytest.mark.parametrize(
    ("sizes", "wrapper"),
    [
        ({"dp": 2}, "ddp"),
        ({"dp": 3}, "fsdp"),
        ({"tp": 2}, None),
        ({"cp": 2}, "ddp"),
        ({"cp": 3}, "fsdp"),
        ({"dp": 2, "tp": 2}, "fsdp"),
        ({"dp": 2, "cp": 2}, "fsdp"),
    ],
    ids=str,
)
def test_gradients(on_ranks, sizes, wrapper):
    on_ranks(torch.Size(sizes.values()).numel(), check_training, sizes, wrapper)


def test_tensor_parallelism_with_local_heads(on_ranks):
    on_ranks(2, check_training, {"tp": 2}, None, False)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_example(ranks):
    root = Path(__file__).parents[2]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"PYTHONPATH": str(root), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, *loopback, root / "examples/context_parallel.py"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    assert "match one process" in result.stdout
