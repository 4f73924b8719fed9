"""Who can race on attention workloads, and who does by default."""

import importlib.util
from collections.abc import Sequence
from functools import partial

import torch

from attnmask.bench import ours, peers, varlen
from attnmask.bench.trial import Contender
from attnmask.core import dispatch

# In the order of checking: what is likeliest to reach the time limit comes last, when the others' caches are warm.
CONTENDERS: dict[str, Contender] = {
    "attnmask": ours.planned,
    "attnmask-triton": partial(ours.on_backend, "triton"),
    "attnmask-torch": partial(ours.on_backend, "torch"),
    "attnmask-dense": ours.from_dense,
    "attnmask-keywords": ours.keywords,
    "attnmask-op": ours.op,
    "attnmask-varlen": ours.packed_tokens,
    "attnmask-sdpa": ours.sdpa_drop_in,
    "attnmask-compiled": ours.compiled,
    "sdpa": partial(peers.sdpa, None),
    "cudnn": partial(peers.sdpa, "CUDNN_ATTENTION"),
    "efficient": partial(peers.sdpa, "EFFICIENT_ATTENTION"),
    "flash": partial(peers.sdpa, "FLASH_ATTENTION"),
    "fa2": varlen.fa2,
    "fa3": partial(varlen.fa3, "flash_attn_interface", True),
    "fa3-fwd": partial(varlen.fa3, "fa3_fwd_interface", False),
    "plain": peers.plain,
    "flex": partial(peers.flex, None),
    "fa4": varlen.fa4,
    "attnmask-cuda": partial(ours.on_backend, "cuda"),
    "flex-tuned": partial(peers.flex, "max-autotune-no-cudagraphs"),
}
INTERFACES = tuple(f"attnmask-{name}" for name in ("dense", "keywords", "op", "varlen", "sdpa", "compiled"))

_QUICK_ON_GPU = ("attnmask", "cudnn", "efficient", "flash", "fa2", "fa3", "fa3-fwd")
_MORE_ON_GPU = ("attnmask-cuda", "attnmask-triton", "attnmask-dense", "plain", "flex", "fa4", "flex-tuned")
_GPU_ONLY = ("cudnn", "efficient", "fa2", "fa3", "fa3-fwd", "fa4")
_MODULES = {"fa3": "flash_attn_interface", "fa3-fwd": "fa3_fwd_interface", "fa4": "flash_attn.cute"}


def defaults(device: torch.device, quick: bool) -> Sequence[str]:
    """`quick` leaves out the peers that compile."""
    if device.type == "cuda":
        return _QUICK_ON_GPU if quick else _QUICK_ON_GPU + _MORE_ON_GPU
    return ("attnmask", "sdpa") if quick else ("attnmask", "attnmask-dense", "sdpa")


def absence(name: str, device: torch.device) -> str | None:
    """Why the contender cannot run here at all; None if it can."""
    if (backend := name.removeprefix("attnmask-")) in dispatch.BACKENDS:
        return dispatch.unavailable(backend, device)
    if name in _GPU_ONLY and device.type != "cuda":
        return "needs an NVIDIA GPU"
    return missing_module(_MODULES[name]) if name in _MODULES else None


def missing_module(module: str) -> str | None:
    try:
        return None if importlib.util.find_spec(module) else f"{module} is not installed"
    except ImportError as error:  # of the package above it
        return f"{module} is not installed" if isinstance(error, ModuleNotFoundError) else str(error)
