"""Switches transformers models, through its registries of attention and mask functions."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnmask.integrations import legacy
from attnmask.integrations.by_name import NAME
from attnmask.integrations.transformers import calls, holders
from attnmask.integrations.transformers.attention import attend
from attnmask.integrations.transformers.labels import token_log_probs
from attnmask.integrations.transformers.masks import plan_mask
from attnmask.integrations.transformers.switching import adopt, require_interface, switch, unswitch

__all__ = ["adopt", "require_interface", "switch", "token_log_probs", "unswitch"]
__getattr__ = legacy.lookup

CHANGES = {"forward": calls.forward}

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, plan_mask)
holders.watch()
