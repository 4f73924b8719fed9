"""`attnmask doctor`: which backends work on this machine, and whether their results are right on it."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor

from attnmask import reference
from attnmask.bias import RelativeBias
from attnmask.core import dispatch
from attnmask.core.default_backend import default_backend
from attnmask.core.installed import version_of
from attnmask.functional import attention
from attnmask.mask import Mask

_BATCH, _HEADS, _KV_HEADS = 2, 2, 1


class _Case(NamedTuple):
    name: str
    dtype: torch.dtype
    q_len: int
    kv_len: int
    head_size: int


_CASES = (
    _Case("packed", torch.bfloat16, 301, 301, 128),
    _Case("packed", torch.float16, 301, 301, 64),
    _Case("blocks", torch.bfloat16, 211, 211, 256),
    _Case("cache", torch.float16, 8, 1030, 128),
    _Case("dense", torch.float16, 70, 150, 64),
    _Case("biased", torch.float32, 49, 49, 32),
)


def doctor(
    device: Annotated[str | None, typer.Option(help="Such as cuda:1 or cpu. By default the current GPU.")] = None,
) -> None:
    """Report which backends work here, and check each against a dense fp64 reference.

    Exits with 1 if a check fails. A backend that is unavailable is no failure.
    """
    where = _device(device)
    ours, triton = (version_of(package) or "not installed" for package in ("attnmask", "triton"))
    typer.echo(f"attnmask {ours}, torch {torch.__version__}, triton {triton}")
    typer.echo(f"Python {platform.python_version()} on {platform.platform()}")
    typer.echo(f"Device {where}: {_describe(where)}")

    if (default := default_backend()) is not None:
        typer.echo(f"Calls that name no backend use {default}, as ATTNMASK_BACKEND or use_backend says")

    typer.echo("\nplanner")
    failures = _run("rules, dense masks, offsets", partial(_check_planner, where))
    for backend in reversed(dispatch.BACKENDS):  # a fault in a kernel fails all that follows it, so kernels come last
        try:
            reason = dispatch.unavailable(backend, where)
        except Exception as error:  # a damaged install must not end the report
            reason, failures = f"FAILED to load, so reinstall attnmask. {type(error).__name__}: {error}", failures + 1
        typer.echo(f"\n{backend} backend: {'available' if reason is None else f'unavailable: {reason}'}")
        for case in _CASES if reason is None else ():
            label = f"{case.name}, {str(case.dtype).removeprefix('torch.')}, head size {case.head_size}"
            failures += _run(label, partial(_check_backend, backend, case, where))
    if failures:
        typer.echo(f"\nChecks that failed: {failures}. Pass a backend= that passed, and report this output.")
        raise typer.Exit(1)
    typer.echo("\nAll checks passed. In brackets: the error, where 100% is twice plain PyTorch's plus four ulps.")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.zeros(1, device=name or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise typer.BadParameter(f"torch cannot use device {name}: {str(error).splitlines()[0]}") from None
    if device.type == "meta":
        raise typer.BadParameter("meta tensors hold no values to check")
    return device


def _describe(device: torch.device) -> str:
    build = f"torch built for CUDA {torch.version.cuda}" if torch.version.cuda else "torch built without CUDA"
    if device.type != "cuda":
        return f"{platform.machine()}; {build}, NVIDIA GPUs visible: {torch.cuda.device_count()}"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB; {build}"


def _run(label: str, check: Callable[[], Iterator[str]]) -> int:
    """Prints what a check finds, and returns 1 if it failed."""
    typer.echo(f"  {label:34}", nl=False)
    findings, failed = [], 0
    try:
        for finding in check():
            findings.append(finding)
    except dispatch.Refusal as refusal:
        findings.append(f"skipped, as {refusal}")
    except Exception as error:  # whatever a broken backend raises is a finding
        findings.append(f"FAILED, {type(error).__name__}: {error}")
        failed = 1
    typer.echo("; ".join(findings))
    return failed


def _rules(case: _Case, device: torch.device) -> dict[str, Any]:
    """Masks that have skipped, whole and partial tiles, and tokens with no partner."""
    position = torch.arange(case.kv_len, device=device)
    shifted = torch.stack([position, position + 37])
    if case.name == "cache":
        return {"causal": True, "kv_lengths": shifted[:, 230] * 3, "key_mask": shifted >= 20}
    if case.name == "blocks":
        return {"segment_ids": shifted % 170 < 150, "pad_id": 0, "block_starts": shifted % 190 == 0}
    if case.name == "packed":
        ids = (shifted > 10).long() + (shifted > 280) + (shifted > 290)
        return {"segment_ids": ids, "pad_id": 2, "causal": True}
    return {"segment_ids": shifted // 3 % 2} if case.name == "biased" else {"window": (100, 30)}


def _mask_and_pairs(case: _Case, device: torch.device) -> tuple[Mask, Tensor]:
    """The planned mask, and on the CPU the pairs that it should allow."""
    pairs = reference.allowed(case.q_len, case.kv_len, **_rules(case, torch.device("cpu")))
    if case.name != "dense":
        return Mask(q_len=case.q_len, kv_len=case.kv_len, device=device, **_rules(case, device)), pairs
    noise = torch.rand(_BATCH, _HEADS, case.q_len, case.kv_len, generator=torch.Generator().manual_seed(0)) < 0.7
    return Mask.from_dense(noise.to(device), **_rules(case, device)), pairs & noise


def _check_planner(device: torch.device) -> Iterator[str]:
    planned = {case.name: _mask_and_pairs(case, device) for case in _CASES}
    lengths = torch.tensor([0, 70, 1, 0, 130])
    offsets, ids = lengths.cumsum(0).to(device), torch.repeat_interleave(lengths)[None]
    total = ids.shape[1]
    planned["offsets"] = (
        Mask.from_cu_seqlens(offsets, offsets, total, total, causal=True),
        reference.allowed(total, total, segment_ids=ids, causal=True),
    )
    for name, (mask, pairs) in planned.items():
        if wrong := int((mask.to_dense().cpu() != pairs).sum()):
            raise ArithmeticError(f"{wrong} pairs of the {name} mask are wrong")
    yield "ok"


def _check_backend(backend: str, case: _Case, device: torch.device) -> Iterator[str]:
    mask, pairs = _mask_and_pairs(case, device)
    q_shape, k_shape = (_BATCH, _HEADS, case.q_len, case.head_size), (_BATCH, _KV_HEADS, case.kv_len, case.head_size)
    shapes: dict[str, tuple[int, ...]] = {"q": q_shape, "k": k_shape, "v": k_shape}
    if case.name == "biased":
        shapes |= {"table": (_HEADS, 13 * 13), "bias": (_BATCH, 1, 1, case.kv_len), "sinks": (_HEADS,)}
    normal = partial(torch.randn, dtype=case.dtype, generator=torch.Generator().manual_seed(0))
    inputs, grad_out = {name: normal(shape) for name, shape in shapes.items()}, normal(q_shape)

    def passes(where: torch.device | str, dtype: torch.dtype, dense: bool) -> Iterator[dict[str, Tensor]]:
        leaves = {name: x.to(where, dtype, copy=True).requires_grad_() for name, x in inputs.items()}
        arguments: dict[str, Any] = dict(leaves)
        if "table" in arguments:
            relative = RelativeBias.window(arguments.pop("table"), (7, 7))
            arguments.update(bias=(relative.to_dense() if dense else relative, leaves["bias"]), softcap=5.0)
        if dense:
            out, _ = reference.attention(**arguments, mask=pairs.to(where), dtype=dtype)
        else:
            out = attention(**arguments, mask=mask, backend=backend)
        yield {"the output": out}
        out.backward(grad_out.to(where, dtype))
        yield {f"the gradient of {name}": x.grad for name, x in leaves.items() if x.grad is not None}

    runs = passes(device, case.dtype, False), passes(device, case.dtype, True), passes("cpu", torch.float64, True)
    for which, found, plain, truth in zip(("forward", "backward"), *runs, strict=True):
        shares = {name: reference.share_of_tolerance(found[name], plain[name], truth[name]) for name in truth}
        for name, share in shares.items():
            if not share <= 1:
                raise ArithmeticError(f"{name} is off by {share:.0%} of the tolerance")
        yield f"{which} ok ({max(shares.values()):.0%})"
