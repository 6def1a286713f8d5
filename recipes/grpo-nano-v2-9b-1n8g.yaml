defaults: grpo-nano-v2-12b-1n8g.yaml
model: {name: nvidia/NVIDIA-Nemotron-Nano-9B-v2}
