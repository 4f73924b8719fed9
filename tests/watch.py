"""Makes silent faults loud: unwritten results hold NaN, and an interpreted kernel may not stray outside its tensors."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch

from attnmask.core import dispatch


@contextlib.contextmanager
def poisoned_allocations():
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
def watched_interpreter():
    """Checks each address that a kernel touches. Yields the launches."""
    from triton.runtime import interpreter

    from attnmask.triton_kernels.launch import Launch

    launches, extents, patched = [], [], {}
    launch, patch_language, builder = Launch.__call__, interpreter._patch_lang, interpreter.interpreter_builder

    def watched_launch(self, at, device):
        launches.append(self)
        extents[:] = np.array(sorted(_extent(x) for x in at if x is not None), dtype=np.uint64).T
        extents[1] = np.maximum.accumulate(extents[1])
        patched.clear()
        with np.errstate(all="ignore"):  # hashes wrap, and dead rows hold NaN
            launch(self, at, device)

    def patch_once(fn):  # the interpreter patches the whole language at each nested call, which takes most of its time
        package = fn.__module__.partition(".")[0]
        if package not in patched:
            patched[package] = patch_language(fn)
        return patched[package]

    def checked(name, pointer_at, mask_at):
        access = getattr(builder, name)

        def wrapper(*args):
            addresses = args[pointer_at].data
            addresses = addresses.ravel() if mask_at is None else addresses[args[mask_at].data.astype(bool)]
            tensor = np.searchsorted(extents[0], addresses, side="right") - 1
            assert ((tensor >= 0) & (addresses < extents[1][tensor])).all(), f"{name} outside the kernel's tensors"
            return access(*args)

        return mock.patch.object(builder, name, wrapper)

    with (
        mock.patch.object(Launch, "__call__", watched_launch),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        checked("create_masked_load", 0, 1),
        checked("create_masked_store", 0, 2),
        checked("create_atomic_rmw", 1, 3),
        checked("create_atomic_cas", 0, None),
    ):
        yield launches


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def planning_with_triton():
    """On a CPU too, where masks are otherwise planned with torch."""
    from attnmask.triton_kernels import planner

    return mock.patch.object(dispatch, "planner", lambda device: planner)
