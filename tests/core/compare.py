"""Runs a call on a backend and holds its results and gradients to the promised error."""

from typing import NamedTuple

import torch

import attnmask
from attnmask import reference
from attnmask.core import dropout
from attnmask.core.library import tile_rows
from tests.cases import on_device
from tests.core.tolerance import share_of_promise, share_of_rounding, sizes_of_terms
from tests.watch import poisoned_allocations

OPTIONS = ("scale", "softcap")


class Backend(NamedTuple):
    name: str
    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    interpreted: bool = False

    @property
    def widest(self):
        return self.dtypes[-1]

    def qkv(self, batch, heads, kv_heads, q_len, kv_len, dim, v_dim=None, dtype=torch.float16):
        """Views of token-major memory, as a model has them."""
        shapes = (q_len, heads, dim), (kv_len, kv_heads, dim), (kv_len, kv_heads, v_dim or dim)
        return [torch.randn(batch, *shape).to(self.device, dtype).transpose(1, 2) for shape in shapes]

    def attention(self, *args, **kwargs):
        args, kwargs = on_device((args, kwargs), self.device)
        with poisoned_allocations():
            return attnmask.attention(*args, backend=self.name, **kwargs)


def pairs_of(q, k, mask=None, repeat_batch=False, **rules):
    """Dense `[B, H|1, Lq, Lk]` on the CPU."""
    if repeat_batch:
        rules = {name: tile_rows(x, len(q)) if isinstance(x, torch.Tensor) else x for name, x in rules.items()}
    pairs = reference.allowed(q.shape[2], k.shape[2], **on_device(rules, "cpu")).expand(len(q), -1, -1, -1)
    return pairs if mask is None else pairs & tile_rows(mask.cpu(), len(q))


def check(
    backend,
    q,
    k,
    v,
    *,
    bias=None,
    relative=None,
    sinks=None,
    dropout_p=0.0,
    wanted=None,
    loss_on=("out", "lse"),
    garbage=True,
    **rest,
):
    """`wanted` names the gradients, by default all. With `garbage`, each token that has no partner holds NaN."""
    options = {name: rest.pop(name) for name in OPTIONS if name in rest}
    pairs = pairs_of(q, k, **rest)
    inputs = {"q": q, "k": k, "v": v, "bias": bias, "table": relative and relative.table, "sinks": sinks}
    inputs = {name: x.to(backend.device) for name, x in inputs.items() if x is not None}
    wanted = [name for name in inputs if wanted is None or name in wanted]
    upstream = {"out": torch.randn(*q.shape[:3], v.shape[3]).to(q.dtype), "lse": torch.randn(q.shape[:3])}
    torch.manual_seed(1)
    factors = _dropout_factors(q, k, dropout_p)

    def differentiate(run, inputs, upstream):
        leaves = {name: x.detach().requires_grad_(name in wanted) for name, x in inputs.items()}
        results = dict(zip(("out", "lse"), run(**leaves), strict=True))
        outputs = [name for name in loss_on if results[name].requires_grad]
        grads = [upstream[name].to(results[name]) for name in outputs]
        if outputs:
            with poisoned_allocations():
                torch.autograd.backward([results[name] for name in outputs], grads)
        return results | {name: _grad_or_zeros(leaves[name]) for name in wanted}

    def relative_of(table):
        return attnmask.RelativeBias(table, relative.q_index.to(table.device), relative.k_index.to(table.device))

    def ours(q, k, v, bias=None, table=None, sinks=None):
        torch.manual_seed(1)
        bias = bias if table is None else (relative_of(table), bias)
        return backend.attention(
            q, k, v, bias=bias, sinks=sinks, dropout_p=dropout_p, return_lse=True, **options, **rest
        )

    def dense(q, k, v, bias=None, table=None, sinks=None, probe=None):
        terms = [x for x in (bias, probe) if x is not None]
        terms += [] if table is None else [relative_of(table).to_dense()]
        dropped = None if factors is None else factors.to(q.device)
        return reference.attention(
            q, k, v, pairs.to(q.device), bias=tuple(terms), sinks=sinks, dropout=dropped, dtype=q.dtype, **options
        )

    def widened(dtype):
        """The inputs, where a bias that hides its pair still does."""
        wide = {name: x.detach().to(dtype) for name, x in inputs.items()}
        for name in wide.keys() & {"bias", "table"}:
            wide[name] = wide[name].masked_fill(inputs[name] < torch.finfo(inputs[name].dtype).min / 2, -torch.inf)
        return wide

    def softmax_weights():
        """They are the LSE's gradient with respect to a bias."""
        probe = torch.zeros(*q.shape[:3], k.shape[2], device=backend.device, requires_grad=True)
        _, lse = dense(**widened(torch.float32), probe=probe)
        return torch.autograd.grad(lse, probe, torch.ones_like(lse))[0]

    truth = differentiate(dense, widened(torch.float64), upstream)
    plain = differentiate(dense, inputs, upstream)
    in_fp32 = plain if q.dtype == torch.float32 else differentiate(dense, widened(torch.float32), upstream)
    terms = sizes_of_terms(
        inputs,
        {name: x * (name in loss_on) for name, x in upstream.items()},
        softmax_weights(),
        factors,
        q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"],
        lambda table: relative_of(table).to_dense(),
    )
    found = differentiate(ours, *(_with_garbage(inputs, upstream, pairs) if garbage else (inputs, upstream)))
    for name in truth:
        assert found[name].shape == truth[name].shape, name
        assert found[name].dtype == (torch.float32 if name == "lse" else plain[name].dtype), name
        # Nothing on the way to the LSE is rounded to 16 bits.
        dtype, baseline = (torch.float32, in_fp32) if name == "lse" else (q.dtype, plain)
        share = share_of_promise(found[name], baseline[name], truth[name], terms[name], dtype)
        assert share <= 1, f"{name} is off by {share:.2f} times the promised error"
        if dtype != torch.float32:
            share = share_of_rounding(found[name], in_fp32[name], truth[name], terms[name], dtype)
            assert share <= 1, f"{name} is off by {share:.2f} times what rounding explains"
    dead = ~pairs.any(3).expand(q.shape[:3])
    assert not found["out"].cpu()[dead].any()
    return found


def _grad_or_zeros(leaf):
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _dropout_factors(q, k, dropout_p):
    if not dropout_p:
        return None
    seed = torch.randint(2**62, (), device=q.device).cpu()
    rows = torch.arange(q.shape[:3].numel()).view(*q.shape[:3], 1)
    return dropout.kept(seed, rows, torch.arange(k.shape[2]), dropout_p) * torch.tensor(
        1 / (1 - dropout_p), dtype=float
    )


def _with_garbage(inputs, upstream, pairs):
    q, k = inputs["q"], inputs["k"]
    dead_queries = ~pairs.any(3, keepdim=True)
    dead_keys = ~pairs.any(2).expand(-1, q.shape[1], -1).unflatten(1, (k.shape[1], -1)).any(2)[..., None]

    def spoiled(x, dead):
        if 0 in x.stride():
            return x
        copy = torch.empty(0, dtype=x.dtype, device=x.device)
        copy.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        return copy.masked_fill_(dead.to(x.device), torch.nan)

    qkv = {name: spoiled(inputs[name], dead_queries if name == "q" else dead_keys) for name in "qkv"}
    return inputs | qkv, upstream | {"out": spoiled(upstream["out"], dead_queries)}
