"""`check` notices small errors, in the dtype that hides them best too."""

import pytest
import torch

from attnmask import RelativeBias
from tests.core.compare import Backend, check

CALLS = {
    "packed": ((2, 4, 2, 150, 150, 64), {"segment_ids": torch.arange(150)[None] // 40, "causal": True}),
    "decoding": ((2, 8, 2, 1, 2000, 64), {}),  # its results are far below 1
    "cross": ((1, 2, 2, 70, 700, 16), {"key_mask": torch.arange(700)[None] < 333}),
}


def off_by(name, spoil):
    """The torch backend, with one of its results spoiled."""

    class Faulty(Backend):
        def attention(self, q, k, v, bias, **options):
            relative, dense = bias if isinstance(bias, tuple) else (None, bias)
            leaves = {"q": q, "k": k, "v": v, "bias": dense, "table": relative and relative.table}
            if name in leaves:
                leaves[name].register_hook(spoil)
            out, lse = super().attention(q, k, v, bias=bias, **options)
            return [
                x + (spoil(x) - x).detach() if name == which else x for which, x in {"out": out, "lse": lse}.items()
            ]

    return Faulty("torch", torch.device("cpu"), ())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["out", "lse", "q", "k", "v"])
@pytest.mark.parametrize("call", CALLS)
def test_an_error_of_two_percent_fails(call, name, dtype):
    sizes, rules = CALLS[call]
    sound = off_by(name, lambda x: x)
    qkv = sound.qkv(*sizes, dtype=dtype)
    check(sound, *qkv, **rules)
    for spoil in (lambda x: x * 1.02, lambda x: x * 0.98, lambda x: x + 0.02 * x * torch.randn_like(x).sign()):
        with pytest.raises(AssertionError, match=f"^{name} is off"):
            check(off_by(name, spoil), *qkv, **rules)


@pytest.mark.parametrize("name", ["bias", "table"])
def test_so_it_does_in_a_parameters_gradient(name):
    faulty = off_by(name, lambda x: x * 1.02)
    parameters = {"bias": torch.randn(1, 2, 49, 49), "relative": RelativeBias.window(torch.randn(2, 169), (7, 7))}
    with pytest.raises(AssertionError, match=f"^{name} is off"):
        check(faulty, *faulty.qkv(2, 2, 2, 49, 49, 32, dtype=torch.bfloat16), **parameters)


def test_the_lse_of_a_16_bit_call_is_held_to_fp32():
    faulty = off_by("lse", lambda x: x + 1e-4)
    with pytest.raises(AssertionError, match=r"^lse is off"):
        check(faulty, *faulty.qkv(1, 2, 2, 70, 70, 64, dtype=torch.bfloat16))
