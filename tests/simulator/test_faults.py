"""The simulator gets sound kernels right, and fails those with a fault planted in their PTX."""

import copy
import re

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.simulator import GPUS, launches, simulating
from tests.simulator.assembler import assembled

SIDE, DEPTH, STEP = 128, 256, 32


@triton.jit
def product(a, b, out, depth, SIDE: tl.constexpr, STEP: tl.constexpr, TMA: tl.constexpr):
    """`a @ b.T`, pipelined."""
    rows, acc = tl.arange(0, SIDE), tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(0, depth, STEP):
        if TMA:
            left, right = a.load([0, first]), b.load([0, first])
        else:
            offsets = rows[:, None] * depth + first + tl.arange(0, STEP)
            left, right = tl.load(a + offsets), tl.load(b + offsets)
        acc = tl.dot(left, right.T, acc)
    tl.store(out + rows[:, None] * SIDE + rows, acc)


def outcome(tma=False, plant=None, dtype=torch.float16, stages=3, spoil=lambda x: x):
    """The simulator's error, or else whether the product is "right" or "wrong"."""
    a, b = torch.randint(-3, 4, (2, SIDE, DEPTH)).to(dtype)
    out = torch.zeros(SIDE, SIDE)
    operands = [TensorDescriptor.from_tensor(x, [SIDE, STEP]) if tma else x for x in (a, b)]
    options = {"num_warps": 8, "num_stages": stages, "enable_fp_fusion": True}
    kernel = copy.copy(product.warmup(*operands, out, DEPTH, SIDE, STEP, tma, grid=(1,), **options))
    if plant is not None:
        kernel.kernel, planted = re.subn(*(text.encode() for text in plant), kernel.kernel)
        assert planted, "the kernel has no such instruction"
    try:
        kernel[(1, 1, 1)](operands[0], spoil(operands[1]), out, DEPTH, SIDE, STEP, tma)
    except RuntimeError as error:
        return str(error)
    return "right" if torch.equal(out, a.float() @ b.float().T) else "wrong"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_sound_product_is_right_and_counted(simulator, dtype):
    assert outcome(dtype=dtype, stages=2) == "right"
    (launch,) = launches()
    assert launch["tensor_flops"] == SIDE * SIDE * DEPTH * dtype.itemsize  # TF32 counts double
    assert launch["bytes_touched"] == 2 * SIDE * DEPTH * dtype.itemsize + 4 * SIDE * SIDE
    assert assembled(launch)["registers"] >= 64  # the accumulator's alone


@pytest.mark.hopper
@pytest.mark.parametrize("tma", [False, True])
def test_no_order_of_warps_spoils_a_sound_product(simulator, tma):
    assert {outcome(tma) for _ in range(20)} == {"right"}


FAULTS = {
    "no barrier": ({"plant": (r"bar\.sync\s+0;", "")}, "wrong|in flight|reading"),
    "no wait for cp.async": ({"plant": (r"cp\.async\.wait_group\s+\d+;", "")}, "wrong"),
    "no wait for wgmma": ({"plant": (r"wgmma\.wait_group\.sync\.aligned\s+\d+;", "")}, "wrong|in flight|reading"),
    "no proxy fence": ({"plant": (r"fence\.proxy\.async\S*;", ""), "stages": 1}, "fence"),
    "no wait for TMA": (
        {"plant": (r"mbarrier\.try_wait[^}]*waitLoop;", ""), "tma": True},
        "wrong|reading|more arrivals",
    ),
    "too many bytes expected": ({"plant": (r"(expect_tx.*, )(\d+);", r"\g<1>1\2;"), "tma": True}, "deadlock"),
    "a tensor too short": ({"spoil": lambda x: x.clone()[:-1]}, "outside"),
    "a misaligned tensor": ({"spoil": lambda x: x.new_zeros(x.numel() + 1)[1:]}, "align"),
    "beyond shared memory": ({"plant": (r"(cp\.async\.cg\S+ \[ %r\d+ \+ )0", r"\g<1>262144")}, "outside"),
    "an unknown instruction": ({"plant": (r"\bret;", "invented.b32 %r1; ret;")}, "lacks this instruction"),
}


@pytest.mark.hopper
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows(simulator, fault):
    options, symptom = FAULTS[fault]
    assert outcome(**{name: value for name, value in options.items() if name not in ("plant", "spoil")}) == "right"
    outcomes = {outcome(**options) for _ in range(5)}
    assert any(re.search(symptom, each) for each in outcomes), outcomes


@pytest.mark.hopper
def test_an_error_names_the_source_line(simulator):
    assert re.search(r"test_faults\.py:\d+", outcome(**FAULTS["a tensor too short"][0]))


@pytest.mark.hopper
def test_a_kernel_that_needs_more_shared_memory_than_the_gpu_has_fails(simulator):
    with simulating(GPUS["h100"]._replace(shared_bytes=48 * 1024)), pytest.raises(Exception, match="shared memory"):
        raise RuntimeError(outcome(stages=5))
