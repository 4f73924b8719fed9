"""Prefills a preallocated KV cache, decodes, and continues with a chunk of 8 tokens, matching one full pass."""

import torch

import attnmask

PROMPT, DECODED, TOTAL, CAPACITY = 200, 222, 230, 512
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

q, k, v = (torch.randn(2, heads, TOTAL, 64, device=device) for heads in (8, 2, 2))
is_token = torch.ones(2, CAPACITY, dtype=torch.bool, device=device)
is_token[1, :17] = False  # the second prompt is padded on the left
full_pass = attnmask.attention(q, k, v, key_mask=is_token[:, :TOTAL], causal=True)

# Unfilled slots may hold anything.
k_cache, v_cache = torch.full((2, 2, 2, CAPACITY, 64), torch.nan, device=device)
kv_lengths = torch.zeros(2, dtype=torch.int32, device=device)


def append(new):
    k_cache[:, :, new], v_cache[:, :, new] = k[:, :, new], v[:, :, new]
    kv_lengths.fill_(new.stop)


def attend(queries):
    """The queries are the last of the filled keys."""
    return attnmask.attention(queries, k_cache, v_cache, key_mask=is_token, kv_lengths=kv_lengths, causal=True)


prefill, chunk = slice(0, PROMPT), slice(DECODED, TOTAL)
decoding = [slice(at, at + 1) for at in range(PROMPT, DECODED)]
for new in [prefill, *decoding, chunk]:
    append(new)
    torch.testing.assert_close(attend(q[:, :, new]), full_pass[:, :, new])
print(f"A prefill of {PROMPT}, {len(decoding)} decoding steps and a chunk of 8 at {TOTAL} keys match one full pass.")

# A cache that grows by concatenation needs no kv_lengths, but its mask must grow with it.
out = attnmask.attention(q[:, :, chunk], k, v, key_mask=is_token[:, :TOTAL], causal=True)
torch.testing.assert_close(out, full_pass[:, :, chunk])
try:
    attnmask.attention(q[:, :, chunk], k, v, key_mask=is_token[:, chunk], causal=True)
except ValueError as error:
    print(f"A mask over the new tokens alone is refused: {error}")
else:
    raise AssertionError("a mask over 8 of 230 keys must be refused")

if device == "cuda":
    query = torch.zeros_like(q[:, :, :1])
    attend(query)  # compiles the kernels before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(query)  # the mask is planned inside the graph, so each replay reads kv_lengths anew
    k_cache[:, :, PROMPT:] = v_cache[:, :, PROMPT:] = torch.nan
    for new in decoding:
        append(new)
        query.copy_(q[:, :, new])
        graph.replay()
        torch.testing.assert_close(out, full_pass[:, :, new])
    print(f"One CUDA graph replayed all {len(decoding)} decoding steps as kv_lengths grew in place.")
