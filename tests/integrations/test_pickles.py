"""Pickles of enabled models: what they name, and that those of release 0.1.0 still open."""

import copy
import gc
import io
import pickle
import pickletools
import subprocess
import sys
import weakref

import pytest
import torch

import attnmask
from tests.integrations.stock import ROOT, forward_calls, pickled

RELEASE = "a5da216"
BUILD = """
import torch
from torch import nn

def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=32, **options))
    tokens, ids = torch.tensor([[5, 6, 7, 8, 9]]), torch.tensor([[1, 1, 2, 2, 2]])
    return model, (tokens,), {"attention_mask": ids, "labels": tokens}

def by_name():
    return gpt2(attn_implementation="attnmask")

def swin():
    from timm.models.swin_transformer import SwinTransformerBlock
    return SwinTransformerBlock(8, (8, 8), num_heads=2, window_size=4, shift_size=2), (torch.randn(1, 8, 8, 8),), {}

def vit():
    from timm.models.vision_transformer import Block
    return Block(8, 2), (torch.randn(1, 5, 8),), {}

def cross():
    from diffusers.models.attention_processor import Attention, AttnProcessor
    return Attention(8, heads=2, dim_head=4, processor=AttnProcessor()), (torch.randn(1, 5, 8),), {}
"""
STORE = """
import importlib.util, sys, attnmask
assert hasattr(attnmask.integrations, "transformers_by_name")
for name, library in eval(sys.argv[1]).items():
    if importlib.util.find_spec(library):
        model, args, kwargs = globals()[name]()
        model = model.eval() if name == "by_name" else attnmask.enable(model.eval())
        torch.save((model, args, kwargs, model(*args, **kwargs)[0].detach()), name)
"""
LIBRARIES = {"gpt2": "transformers", "by_name": "transformers", "swin": "timm", "vit": "timm", "cross": "diffusers"}


def build(name):
    pytest.importorskip(LIBRARIES[name])
    builders = {}
    exec(BUILD, builders)
    model, args, kwargs = builders[name]()
    return attnmask.enable(model.eval()), lambda model: model(*args, **kwargs)[0]


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_pickle_names_one_function(name):
    model, run = build(name)
    named = [x for op, x, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL" and "attnmask" in x]
    assert [x for x in named if not x.endswith("ScaledProcessor")] == ["attnmask.integrations restore"]
    assert torch.equal(run(pickled(model)), run(model))
    assert forward_calls(pickled(model), run)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_model_is_freed_with_its_last_reference(name):
    gc.disable()
    try:
        model, run = build(name)
        run(model)
        parts = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
        del model
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The release writes them anew, since a pickle also depends on the version of the model's library."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "attnmask", "triton_kernels"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "-c", BUILD + STORE, repr(LIBRARIES)], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_pickle_of_the_release_opens_whole(stored, name):
    pytest.importorskip(LIBRARIES[name])
    model, args, kwargs, expected = torch.load(io.BytesIO((stored / name).read_bytes()), weights_only=False)

    def run(model):
        return model(*args, **kwargs)[0]

    for each in (model, copy.deepcopy(model), pickled(model), attnmask.enable(copy.deepcopy(model))):
        torch.testing.assert_close(run(each), expected)
        assert forward_calls(each, run)
        if name == "by_name":
            each.set_attn_implementation("sdpa")
        assert not forward_calls(attnmask.disable(each), run)
        assert name == "by_name" or not [x for part in each.modules() for x in vars(part) if "attnmask" in x]


@pytest.mark.slow
def test_a_pickle_of_the_release_opens_in_a_new_process(stored):
    pytest.importorskip("transformers")
    code = f"""import torch
model, args, kwargs, expected = torch.load({str(stored / "by_name")!r}, weights_only=False)
torch.testing.assert_close(model(*args, **kwargs)[0], expected)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
