"""Trains a small language model on packed text through `torch.ops.attnmask.attention`, beside a twin on masked SDPA.

The text is Python's own language reference, one paragraph a document.
"""

import argparse
import copy
import random
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import attnmask

BATCH, LENGTH, WIDTH, HEADS, LAYERS, BYTES = 4, 500, 64, 2, 2, 256
PAD, IGNORE = 0, -100
# How far the two losses may part. In bf16, both models run under autocast.
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-3}
device = "cuda" if torch.cuda.is_available() else "cpu"


def with_attnmask(q, k, v, segment_ids):
    return torch.ops.attnmask.attention(q, k, v, segment_ids=segment_ids, pad_id=PAD, causal=True)


def with_sdpa(q, k, v, segment_ids):
    same_document = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return F.scaled_dot_product_attention(q, k, v, same_document.tril())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, segment_ids, attend):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(attend(q, k, v, segment_ids).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens, segment_ids, attend):
        x = self.token(tokens) + self.position(attnmask.position_ids(segment_ids, pad_id=PAD))
        for block in self.blocks:
            x = block(x, segment_ids, attend)
        # A document's last token has nothing to predict: what follows it is another document.
        continues = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] != PAD)
        return F.cross_entropy(self.head(x[:, :-1]).flatten(0, 1), tokens[:, 1:].where(continues, IGNORE).flatten())


def packed_rows():
    """Endless `(tokens, segment_ids)`. Ids count from 1, and the room that the next document does not fit is padded."""
    paragraphs = [" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")]
    documents = [paragraph.encode()[:LENGTH] for paragraph in paragraphs if len(paragraph) > 20]
    rng = random.Random(0)
    while True:
        tokens, ids = [], []
        while len(tokens) + len(document := rng.choice(documents)) <= LENGTH:
            tokens += document
            ids += [ids[-1] + 1 if ids else 1] * len(document)
        padding = [PAD] * (LENGTH - len(tokens))
        yield tokens + padding, ids + padding


def next_batch(rows):
    return torch.tensor([next(rows) for _ in range(BATCH)], device=device).unbind(1)


def loss_of(model, batch, attend, dtype):
    with torch.autocast(device, torch.bfloat16, enabled=dtype == "bf16"):
        return model(*batch, attend)


def train_step(model, optimizer, batch, attend, dtype):
    loss = loss_of(model, batch, attend, dtype)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main(steps, dtype):
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.AdamW(each.parameters(), lr=3e-3) for each in (model, twin))
    rows = packed_rows()
    probe = next_batch(rows)
    before = loss_of(model, probe, with_attnmask, dtype).item()

    print(f"{steps} steps of {BATCH} x {LENGTH} packed tokens in {dtype} on {device}\nstep  attnmask      SDPA")
    for step in range(1, steps + 1):
        batch = next_batch(rows)
        loss = train_step(model, optimizer, batch, with_attnmask, dtype)
        twin_loss = train_step(twin, twin_optimizer, batch, with_sdpa, dtype)
        if step in (1, steps) or step % 10 == 0:
            print(f"{step:4}  {loss:8.5f}  {twin_loss:8.5f}", flush=True)
        if step <= 100:  # in a long run, rounding alone parts any two models
            matches = abs(loss - twin_loss) < TOLERANCES[dtype]
            assert matches, f"step {step}: attnmask gives {loss} but SDPA gives {twin_loss}"

    after = loss_of(model, probe, with_attnmask, dtype).item()
    assert after < before, f"the loss went from {before} to {after}"
    print(f"The loss matches masked SDPA's, and on a fixed batch it fell from {before:.2f} to {after:.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--dtype", choices=TOLERANCES, default="fp32", help="(default: %(default)s)")
    if (options := parser.parse_args()).steps < 1:
        parser.error(f"--steps must be 1 or more, got {options.steps}")
    main(options.steps, options.dtype)
