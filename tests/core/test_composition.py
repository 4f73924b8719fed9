"""The ops under torch's compilers, transforms and modes."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnmask
from attnmask import Mask, RelativeBias, attention, functional, reference
from attnmask.core import ops
from attnmask.mask import planning
from attnmask.mask.rules import check_rules

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def inputs(batch=2, length=19):
    qkv = [torch.randn(batch, length, heads, 8, device=DEVICE).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    return *qkv, torch.randint(3, (batch, length), device=DEVICE).sort().values


def with_gradients(function, *args):
    out = function(*args)
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def by_reference(q, k, v, ids):
    pairs = reference.allowed(q.shape[2], k.shape[2], q.device, segment_ids=ids, pad_id=0, causal=True)
    return reference.attention(q, k, v, pairs)[0].float()


def dense(ids):
    return ((ids[:, :, None] == ids[:, None]) & (ids != 0)[:, None]).tril()[:, None]


INTERFACES = {
    "keywords": lambda q, k, v, ids: attention(q, k, v, segment_ids=ids, pad_id=0, causal=True),
    "mask": lambda q, k, v, ids: attention(q, k, v, Mask(segment_ids=ids, pad_id=0, causal=True)),
    "dense": lambda q, k, v, ids: attention(q, k, v, dense(ids)),
    "op": lambda q, k, v, ids: torch.ops.attnmask.attention(q, k, v, segment_ids=ids, pad_id=0, window=[None, 0]),
    "op with a plan": lambda q, k, v, ids: torch.ops.attnmask.attention_with_lse(
        q, k, v, plan=Mask(segment_ids=ids, pad_id=0, causal=True).plan
    )[0],
    "sdpa": lambda q, k, v, ids: attnmask.scaled_dot_product_attention(
        q, k, v, torch.where(dense(ids), 0.0, -torch.inf), enable_gqa=True
    ),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("interface", INTERFACES)
def test_one_graph_serves_all_lengths(interface):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(INTERFACES[interface], fullgraph=True, dynamic=True, backend=counter)
    for batch, length in ((3, 196), (3, 257), (5, 64), (2, 33)):
        args = inputs(batch, length)
        want = with_gradients(by_reference, *args)
        torch.testing.assert_close(with_gradients(compiled, *args), want, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(with_gradients(INTERFACES[interface], *args), want, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@torch._dynamo.config.patch(error_on_recompile=True)
def test_inductor_with_a_mask_argument_and_every_option():
    def step(q, k, v, table, sinks, mask):
        bias = RelativeBias.t5(table, q.shape[2], k.shape[2])
        out, lse = attention(
            q * 2, k.contiguous(), v[..., :5], mask, bias=bias, sinks=sinks, softcap=9.0, return_lse=True
        )
        return out + lse[..., None]

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    parameters = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((16, 4), (4,))]
    for length in (196, 257):
        *qkv, ids = inputs(3, length)
        args = *qkv, *parameters, Mask(segment_ids=ids, causal=True)
        torch.testing.assert_close(with_gradients(compiled, *args), with_gradients(step, *args), atol=1e-3, rtol=1e-4)


def test_compiled_varlen_merge_and_position_ids():
    def step(x, offsets, positions):
        out, lse = attnmask.varlen_attention(x, x, x, offsets, offsets, causal=True, window=(3, -1), return_lse=True)
        row = x.transpose(0, 1)[None]
        other, other_lse = attention(
            row, row, row, Mask.from_position_ids(attnmask.position_ids(positions)), return_lse=True
        )
        return attnmask.merge([out.transpose(0, 1)[None], other], [lse[None], other_lse])[0]

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for offsets in ([0, 5, 12], [0, 1, 9, 9, 30]):
        x = torch.randn(offsets[-1], 2, 8, device=DEVICE, requires_grad=True)
        args = x, torch.tensor(offsets, device=DEVICE), torch.arange(len(x), device=DEVICE)[None] // 7
        torch.testing.assert_close(with_gradients(compiled, *args), with_gradients(step, *args))
    assert counter.frame_count == 1


def test_a_growing_q_offset_compiles_once():
    counter = CompileCounterWithBackend("aot_eager")

    def step(q, k, v, offset):
        return attention(q, k, v, causal=True, window=(7, None), q_offset=offset)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    q, k, v, _ = inputs()
    for offset in (3, 4, 11):
        torch.testing.assert_close(compiled(q[:, :, :5], k, v, offset), step(q[:, :, :5], k, v, offset))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_mask_argument(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return attention(q, k, v, mask)

    def arguments(length):
        *qkv, ids = inputs(3, length)
        return *qkv, Mask(segment_ids=ids, pad_id=0, causal=True)

    length = torch.export.Dim("length")
    shapes = [{2: length}] * 3 + [[[{3: length}] * 2]]
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Model(), arguments(19), dynamic_shapes=shapes, strict=strict), stored)
    program, args = torch.export.load(stored), arguments(40)
    for form in (program, program.run_decompositions()):
        torch.testing.assert_close(with_gradients(form.module(), *args), with_gradients(Model(), *args))


@pytest.mark.parametrize("interface", ["keywords", "op"])
def test_export_plans_inside_the_graph(interface):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, ids):
            return INTERFACES[interface](q, k, v, ids)

    length = torch.export.Dim("length")
    program = torch.export.export(Model(), inputs(), dynamic_shapes=[{2: length}] * 3 + [{1: length}])
    args = inputs(2, 33)
    torch.testing.assert_close(with_gradients(program.module(), *args), with_gradients(Model(), *args))


@pytest.mark.parametrize("layout", ["token-major", "sliced", "expanded", "columns first"])
def test_opcheck(layout):
    q, k, v, ids = inputs()
    q = {
        "token-major": q,
        "sliced": torch.randn(2, 19, 3, 4, 8, device=DEVICE)[:, :, 1].transpose(1, 2),
        "expanded": q[:1, :, :1].expand_as(q),
        "columns first": q.mT.contiguous().mT,
    }[layout].detach()
    bias = torch.randn(19, 1, 1, 19, device=DEVICE).permute(1, 2, 3, 0).requires_grad_()
    for values in (v, v[..., :3].detach()):
        call = functional.checked_call(
            "attention", q, k.detach().contiguous(), values, dense(ids), bias, None, None, None, 0.0, None, {}
        )
        torch.library.opcheck(
            ops.forward_op, call, test_utils=("test_schema", "test_faketensor", "test_autograd_registration")
        )
        with torch.no_grad():
            out, stats, residual = ops.forward_op(*call)
            backward = (*call, out, stats, residual, out.clone(), None, [True] * 4 + [False] * 2)
            torch.library.opcheck(ops.backward_op, backward, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_export_does_not_take_an_expanded_mask_for_granted(dtype):
    class Model(torch.nn.Module):
        def forward(self, q, mask):
            return attnmask.scaled_dot_product_attention(q, q, q, mask)

    q, mask = torch.randn(2, 3, 40, 8, device=DEVICE), (torch.rand(2, 3, 40, 40, device=DEVICE) < 0.7).to(dtype)
    program = torch.export.export(Model(), (q, mask[:1, :1, :1].expand_as(mask)))
    torch.testing.assert_close(program.module()(q, mask), Model()(q, mask))


def test_mask_functions_and_repeating_batches_compile_once():
    def step(q, ids, keys):
        mask = Mask.from_function(lambda b, h, i, j: i >= j, None, None, q.shape[2], q.shape[2], q.device)
        return attention(q, q, q, mask) + attention(q, q, q, segment_ids=ids, key_mask=keys, repeat_batch=True)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for length in (40, 77):
        args = torch.randn(12, 1, length, 8, device=DEVICE), inputs(3, length)[3], inputs(6, length)[3]
        torch.testing.assert_close(compiled(*args), step(*args))
    assert counter.frame_count == 1


def test_opcheck_of_the_public_op_and_the_planner():
    q, k, v, ids = inputs()
    torch.library.opcheck(torch.ops.attnmask.attention.default, (q, k, v), {"segment_ids": ids, "causal": True})
    halves = [x.detach().half().requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(torch.ops.attnmask.attention.default, halves)
    torch.library.opcheck(planning.plan_rules, check_rules({"segment_ids": ids, "causal": True}))


@pytest.mark.parametrize("interface", ["keywords", "dense", "op"])
@pytest.mark.parametrize("ids_axis", [0, None])
def test_vmap_of_both_passes(interface, ids_axis):
    q, k, v, ids = inputs(6)
    q, k, v, ids = (x.detach().unflatten(0, (3, 2)) for x in (q, k, v, ids))
    gradient = torch.func.grad(lambda q, k, v, ids: INTERFACES[interface](q, k, v, ids).square().sum(), (0, 1, 2))
    ids = ids if ids_axis == 0 else ids[0]
    found = torch.vmap(gradient, (1, None, 0, ids_axis))(q.transpose(0, 1), k[0], v, ids)
    for at in range(3):
        want = gradient(q[at], k[0], v[at], ids[at] if ids_axis == 0 else ids)
        torch.testing.assert_close([x[at] for x in found], list(want))


def test_per_sample_gradients_of_a_shared_bias():
    q, k, v, _ = inputs(3)
    bias = torch.randn(1, 4, 19, 19, device=DEVICE)

    def gradients(attend):
        loss = torch.func.grad(lambda bias, q, k, v: attend(q[None], k[None], v[None], bias=bias).square().sum())
        return torch.vmap(loss, (None, 0, 0, 0))(bias, q.detach(), k.detach(), v.detach())

    torch.testing.assert_close(
        gradients(attention), gradients(lambda *a, **kw: reference.attention(*a, **kw)[0].float())
    )


def test_gradcheck_in_fp64():
    qkv = [torch.randn(1, heads, 5, 3, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(lambda *qkv: attention(*qkv, causal=True, return_lse=True), qkv)


def test_higher_and_forward_derivatives_raise():
    q, k, v, _ = inputs()
    (dq,) = torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()
    q, k, v = q.detach(), k.detach(), v.detach()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(lambda q: attention(q, k, v).sum())(q).sum())(q)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: attention(q, k, v), (q,), (q,))
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
        attention(forward_ad.make_dual(q, q), k, v)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("style", ["reentrant", "whole", "selective", "compiled selective"])
def test_checkpointing_replays_dropout(style):
    def block(q, k, v, ids):
        return attention(q.sin(), k, v, segment_ids=ids, dropout_p=0.4)

    def checkpointed(*args):
        return checkpoint(block, *args, use_reentrant=style == "reentrant", **options)

    keep_attention = functools.partial(create_selective_checkpoint_contexts, [torch.ops.attnmask._fwd.default])
    options = {"context_fn": keep_attention} if "selective" in style else {}
    args = inputs()
    torch.manual_seed(1)
    want = with_gradients(block, *args)[1:]
    torch.manual_seed(1)
    compiled = style.startswith("compiled")
    out = (torch.compile(checkpointed, fullgraph=True, backend="aot_eager") if compiled else checkpointed)(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out.square().sum().backward()
    torch.testing.assert_close([x.grad for x in args[:3]], list(want))
    if style == "whole":
        assert {"attnmask::_fwd", "attnmask::_bwd"} <= {event.name for event in profile.events()}


def test_dispatch_modes_see_one_op_a_pass():
    q, k, v, ids = inputs()
    mask = Mask(segment_ids=ids)
    with Recorder() as recorder:
        attention(q, k, v, mask).backward(q.detach())
    assert [name for name in recorder.names if not name.startswith("aten::")] == ["attnmask::_fwd", "attnmask::_bwd"]


def test_flop_counter():
    q, k, v, ids = inputs()
    with FlopCounterMode(display=False) as counter:
        attention(q, k, v, segment_ids=ids).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 4 * 19 * 19 * 8) * (2 + 5)


@pytest.mark.parametrize("interface", INTERFACES)
def test_meta_tensors(interface):
    q, k, v, ids = (x.detach().to("meta").requires_grad_(x.requires_grad) for x in inputs())
    assert [x.shape for x in with_gradients(INTERFACES[interface], q, k, v, ids)] == [x.shape for x in (q, q, k, v)]


def test_a_meta_mask_with_no_tensor_rules():
    q = torch.empty(1, 1, 5, 8, device="meta")
    assert attention(q, q, q, causal=True).is_meta


@pytest.mark.parametrize("interface", INTERFACES)
def test_inference_mode(interface):
    args = inputs()
    with torch.inference_mode():
        torch.testing.assert_close(INTERFACES[interface](*args), by_reference(*args))


@pytest.mark.parametrize("interface", ["keywords", "op", "sdpa"])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(interface, compiled):
    q, k, v, ids = inputs()
    function = (
        torch.compile(INTERFACES[interface], fullgraph=True, backend="aot_eager") if compiled else INTERFACES[interface]
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        out = function(q, k, v.bfloat16(), ids)
    assert torch.equal(out, INTERFACES[interface](q.bfloat16(), k.bfloat16(), v.bfloat16(), ids))
    out.sum().backward()
    assert q.grad.dtype == torch.float32


def test_a_mask_survives_copies_and_pickles():
    mask = Mask.from_dense(torch.rand(2, 1, 5, 7) < 0.5, repeat_batch=True)
    stored = io.BytesIO()
    torch.save(mask, stored)
    stored.seek(0)
    for other in (copy.deepcopy(mask), torch.load(stored), mask.to("cpu")):
        assert torch.equal(other.to_dense(), mask.to_dense()) and other._repeat_batch


def test_import_loads_nothing_beyond_torch():
    script = (
        "import sys, torch; before = set(sys.modules); import attnmask; "
        "print(sorted(name for name in set(sys.modules) - before if not name.startswith('attnmask')))"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert loaded.strip() == "[]"
