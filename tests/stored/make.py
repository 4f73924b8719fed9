"""Writes the files that `test_stored.py` opens. Run it with the release on `PYTHONPATH`, on the oldest torch:

python tests/stored/make.py tests/stored/0.1.0
attnmask bench --cpu --shape 1,2,40,8 --only attnmask,sdpa --json tests/stored/0.1.0/bench.json
"""

import sys
from pathlib import Path

import torch

import attnmask
from attnmask import Mask, RelativeBias

LENGTH = 40
# Those that an exported program can hold: it has no backward pass.
OPS = "attention attention_with_lse _attend _fwd _plan _plan_offsets _pack _trace"


def ids(length):
    return (torch.arange(length) // 7 % 4)[None]


def masks(length):
    """One of each form of plan."""
    token, offsets = torch.arange(length), torch.tensor([0, 9, length])
    return {
        "intervals": Mask(causal=True, window=(5, 0), kv_len=length),
        "tags": Mask(segment_ids=ids(length).repeat(2, 1), pad_id=0, causal=True, repeat_batch=True),
        "branches": Mask(branch_ids=ids(length), causal=True),
        "offsets": Mask.from_cu_seqlens(offsets, offsets, length, length, causal=True),
        "bits": Mask.from_dense(((token[:, None] * token) % 3 == 1)[None, None]),
        "any queries": Mask.from_dense((ids(length) != 0)[:, None, None]),
    }


def inputs(length):
    x = torch.arange(4 * length * 4.0).sin().view(4, 1, length, 4)
    planned = masks(length)
    return x, ids(length), planned["tags"], planned["any queries"]


class Model(torch.nn.Module):
    """Reaches every op that a program can hold."""

    def forward(self, x, segment_ids, mask, key_mask):
        length = x.shape[2]
        offsets = torch.stack([segment_ids[0, 0], segment_ids[0, 0] + 9, segment_ids[0, 0] + length])
        packed = x[0].transpose(0, 1)
        return (
            attnmask.attention(x, x, x, mask, bias=RelativeBias.alibi(1, length, length), softcap=3.0),
            attnmask.attention(x, x, x, key_mask),
            attnmask.attention(x, x, x, segment_ids=segment_ids, pad_id=0, window=(4, None)),
            attnmask.attention(x, x, x, (segment_ids[:, :, None] >= segment_ids[:, None])[:, None]),
            attnmask.varlen_attention(packed, packed, packed, offsets, offsets, causal=True),
            torch.ops.attnmask.attention(x, x, x, segment_ids=segment_ids, causal=True),
        )


def schemas():
    return [str(getattr(torch.ops.attnmask, name).default._schema) for name in OPS.split()]


def save(program, path):
    for node in program.graph.nodes:
        node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}  # the rest names source files
    torch.export.save(program, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    torch.save(masks(LENGTH), folder / "masks.pt")
    (folder / "schemas.txt").write_text("\n".join(schemas()) + "\n")
    program = torch.export.export(Model(), inputs(LENGTH))
    decomposed = program.run_decompositions()
    save(program, folder / "exported.pt2")
    save(decomposed, folder / "decomposed.pt2")
