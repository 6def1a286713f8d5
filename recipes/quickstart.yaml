# SmolLM2 learns to answer two-digit sums, in a few minutes on a laptop.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/sums-train.jsonl
  validation: data/sums-validation.jsonl
  system_prompt: Reply with a number.
  max_prompt_tokens: 64
generation:
  max_new_tokens: 12
optimizer:
  lr: 2.0e-5
train:
  steps: 12
  prompts_per_step: 8
validation:
  every: 4
