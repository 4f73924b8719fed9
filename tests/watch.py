"""Changes to torch and Triton for the length of a test."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch


@contextlib.contextmanager
def poisoned_allocations():
    """Makes an unwritten result loud."""

    def poisoning(allocate):
        @functools.wraps(allocate)
        def wrapper(*args, **kwargs):
            x = allocate(*args, **kwargs)
            return x.fill_(torch.nan if x.is_floating_point() else 85)

        return wrapper

    places = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_permuted"), (torch.Tensor, "new_empty")]
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


@contextlib.contextmanager
def quick_interpreter():
    """Triton's interpreter patches the whole language again at each nested call, which takes most of its time."""
    from triton.runtime import interpreter

    patched, builder = {}, interpreter.interpreter_builder
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def quiet_launch(*args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # hashes wrap, and dead rows hold NaN
            launch(*args, **kwargs)

    def patch_once(fn):
        package = fn.__module__.partition(".")[0]
        if package not in patched:
            patched[package] = patch_language(fn)
        return patched[package]

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", quiet_launch),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield
