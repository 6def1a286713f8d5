# Episodes of several turns: GSM8K with a calculator tool.
defaults: grpo-qwen2.5-0.5b-gsm8k-1n1g.yaml
environment:
  name: examples/calculator.py:Calculator
  max_turns: 6
