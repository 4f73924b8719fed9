"""Packed calls, and the probe before the first, under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import attnmask
from tests.distributed.world import World
from tests.integrations.stock import assert_same
from tests.integrations.transformers_cases import FLAT, run_apart, tiny_pair

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    ranks = World(2, "gloo", tmp_path_factory)
    yield ranks
    ranks.stop()


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    layers = [x for x in model.modules() if type(x).__name__.endswith("Layer")]
    for module in (*layers, model.base_model, model):
        fully_shard(module, mesh=mesh)
    return model


def check_gradients(kind, head, wrapper):
    """Only the first rank's row is packed."""
    stock, model = (x.cpu() for x in tiny_pair(kind, head, tie_word_embeddings=False))
    tokens, ids = torch.arange(5, 33).view(2, 1, 14), torch.stack([FLAT, FLAT.sign()]).cpu()
    for row, line in zip(tokens, ids, strict=True):
        if head == "CausalLM":
            loss = run_apart(stock, row, line)[1]
        else:
            loss = cross_entropy(torch.cat([stock(row[line == i][None]).logits[0] for i in line.unique()]), row[0])
        loss.backward()
    if wrapper == "fsdp, then enable":
        attnmask.enable(shard(attnmask.disable(model)))
    if kind == "llama":
        model.train().gradient_checkpointing_enable()
    ddp = torch.nn.parallel.DistributedDataParallel
    parallel = ddp(model) if wrapper == "ddp" else shard(model) if wrapper == "fsdp" else model
    row, line = tokens[dist.get_rank()], ids[dist.get_rank()]
    for _ in range(2):  # the sum of two steps' means is the sum over the two ranks
        parallel(row, attention_mask=line, labels=row).loss.backward()
    found = {name: x.grad if wrapper == "ddp" else x.grad.full_tensor() for name, x in model.named_parameters()}
    assert_same(found, {name: x.grad for name, x in stock.named_parameters()})


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp, then enable"])
@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("modernbert", "MaskedLM")])
def test_gradients(world, kind, head, wrapper):
    world.run(check_gradients, kind, head, wrapper)


def check_a_late_hook():
    stock, model = (x.cpu() for x in tiny_pair("llama"))
    tokens, ids = torch.arange(5, 19)[None], FLAT.cpu()
    shard(model)(tokens, attention_mask=ids)
    if dist.get_rank() == 0:
        model.model.norm.register_forward_hook(lambda *call: None)
    torch.testing.assert_close(model(tokens, attention_mask=ids.sign()).logits, stock(tokens).logits)
    if dist.get_rank() == 1:
        model.model.norm.register_forward_hook(lambda *call: None)
    with pytest.raises(ValueError, match="again on every rank"):
        model(tokens, attention_mask=ids)
    logits = attnmask.enable(model)(tokens, attention_mask=ids).logits
    torch.testing.assert_close(logits, run_apart(stock, tokens, ids)[0])


def test_a_hook_on_one_rank_starts_no_collective(world):
    world.run(check_a_late_hook)
