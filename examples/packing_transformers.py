"""Three samples packed in one row of GPT-2, told apart by their ids in `attention_mask`.

Needs the `transformers` extra, and downloads GPT-2.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnmask

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device)

samples = [tokenizer.encode(text) for text in ("Cats sleep", "The sky is blue.", "Two and two make")]
padding = [tokenizer.eos_token_id] * 2
input_ids = torch.tensor([samples[0] + padding + samples[1] + samples[2]], device=device)
attention_mask = torch.tensor([[1, 1, 1, 0, 0, 2, 2, 2, 2, 2, 3, 3, 3, 3]], device=device)  # 0 is padding

with torch.no_grad():
    alone = [model(x, labels=x) for x in (torch.tensor([sample], device=device) for sample in samples)]
logits_apart = torch.cat([output.logits[0] for output in alone])
counts = [len(sample) - 1 for sample in samples]
loss_apart = sum(output.loss * count for output, count in zip(alone, counts, strict=True)) / sum(counts)


def run_packed(name):
    output = model(input_ids, attention_mask=attention_mask, labels=input_ids)
    difference = (output.logits[attention_mask != 0] - logits_apart).abs().max().item()
    print(f"{name}: loss {output.loss:.4f} (apart: {loss_apart:.4f}), largest difference in logits {difference:.1e}")
    return output.loss, difference


run_packed("stock transformers")  # reads the ids as ones, so samples see each other

attnmask.enable(model)
loss, difference = run_packed("attnmask")
loss.backward()
assert difference < 1e-3 and abs(loss - loss_apart) < 1e-4
