"""A policy-gradient step on one prompt with four continuations, where the prompt is stored and computed once.

Needs the `transformers` extra. The model is a small random Llama.
"""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

import attnmask
from attnmask.integrations.transformers import token_log_probs

device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(vocab_size=1000, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config).to(device)

prompt, *continuations = (torch.randint(1000, (length,), device=device) for length in (200, 30, 17, 25, 9))
advantages = torch.tensor([1.0, -0.5, 0.25, -0.75], device=device)


def gradient(log_probs):
    """Of the objective, given the log-probability of each continuation."""
    return torch.cat([x.flatten() for x in torch.autograd.grad(-(advantages * log_probs).sum(), model.parameters())])


# Unshared: one row for each continuation, each with its own copy of the prompt.
rows = [torch.cat([prompt, continuation]) for continuation in continuations]
input_ids, attention_mask = (pad_sequence(x, batch_first=True) for x in (rows, [torch.ones_like(row) for row in rows]))
logits = model(input_ids, attention_mask=attention_mask).logits
per_token = logits[:, :-1].log_softmax(-1).gather(-1, input_ids[:, 1:, None])[..., 0] * attention_mask[:, 1:]
unshared = per_token[:, len(prompt) - 1 :].sum(1)
unshared_gradient, unshared_tokens = gradient(unshared), input_ids.numel()

# Shared: one row, with the prompt as branch 0. Its last token predicts the first of every continuation.
attnmask.enable(model)
input_ids = torch.cat([prompt, *continuations])[None]
branch_ids = torch.cat([torch.full_like(part, branch) for branch, part in enumerate([prompt, *continuations])])[None]
logits = model(input_ids, branch_ids=branch_ids).logits
per_token = token_log_probs(logits, input_ids, branch_ids=branch_ids)
shared = per_token.new_zeros(1 + len(continuations)).index_add(0, branch_ids[0], per_token[0])[1:]
shared_gradient = gradient(shared)

print(f"{input_ids.numel()} tokens in place of {unshared_tokens}")
for name, found, expected in (
    ("log-probabilities", shared, unshared),
    ("gradients", shared_gradient, unshared_gradient),
):
    difference = ((found - expected).abs().max() / expected.abs().max()).item()
    print(f"{name}: largest relative difference from the unshared batch {difference:.1e}")
    assert difference < 1e-4
