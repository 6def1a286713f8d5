# Episodes of several turns: GSM8K with a calculator tool, on one GPU.
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
cluster:
  device: cuda
data:
  train: openai/gsm8k:main
  validation: openai/gsm8k:main@test
  max_prompt_tokens: 512
environment:
  name: examples/calculator.py:Calculator
  max_turns: 6
