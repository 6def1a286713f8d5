algorithm:
  kl_coef: 0.05
cluster:
  device: cpu
data:
  max_prompt_tokens: 64
  train: train.jsonl
  validation: validation.jsonl
generation:
  max_new_tokens: 8
model:
  name: model
optimizer:
  eps: 0.0001
  lr: 0.003
  warmup_steps: 4
output:
  dir: run
  rollouts: none
  save_every: 2
reward: reward.py:digits
train:
  prompts_per_step: 4
  steps: 3
