"""How many tokens hold 95% of SmolLM2's probability, along its own samples. Run: python -m benchmarks.nucleus GSM8K.jsonl"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.logprobs import QUANTILES
from nemo_rl_mg.models import hub

if __name__ == "__main__":
    folder = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder, padding_side="left"),
    )
    questions = [
        [{"role": "user", "content": json.loads(line)["question"]}]
        for line in Path(sys.argv[1]).read_text().splitlines()[:16]
    ]
    inputs = tokenizer.apply_chat_template(questions, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    output = model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        top_p=0.95,
        max_new_tokens=64,
        output_logits=True,
        return_dict_in_generate=True,
    )
    is_real = output.sequences[:, -len(output.logits) :] != tokenizer.pad_token_id
    probabilities = torch.stack(output.logits, 1)[is_real].softmax(1).sort(descending=True).values
    print(((probabilities.cumsum(1) < 0.95).sum(1) + 1.0).quantile(torch.tensor(QUANTILES)).round().tolist())
