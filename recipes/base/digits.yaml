# A task that a random model learns on a CPU in a minute: to repeat the last digit of the prompt.
cluster: {device: cpu}
data:
  train: ../data/digits-train.jsonl
  validation: ../data/digits-validation.jsonl
  max_prompt_tokens: 16
reward: ../examples/digits.py:repeats
generation: {max_new_tokens: 4}
optimizer: {lr: 2.0e-3, schedule: linear}
train: {steps: 130, prompts_per_step: 16}
validation: {every: 26}
