"""Fused attention for PyTorch that takes segment IDs and any sequence length."""

import importlib
from typing import Any

from attnmask.bias import RelativeBias
from attnmask.core.default_backend import use_backend
from attnmask.functional import attention, explain
from attnmask.integrations import disable, enable
from attnmask.mask import Mask
from attnmask.merging import merge
from attnmask.positions import position_ids
from attnmask.sdpa import scaled_dot_product_attention
from attnmask.varlen import varlen_attention

__version__ = "0.1.0"

__all__ = [
    "Mask",
    "RelativeBias",
    "attention",
    "disable",
    "enable",
    "explain",
    "merge",
    "position_ids",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]


def __getattr__(name: str) -> Any:
    # On first use: few programs need them, and torch's DeviceMesh and DTensor are slow to import.
    if name in ("distributed", "flash_attn", "reference", "xformers"):
        return importlib.import_module(f"attnmask.{name}")
    raise AttributeError(f"module 'attnmask' has no attribute {name!r}")
