defaults: base/math.yaml
model:
  name: nvidia/NVIDIA-Nemotron-Nano-12B-v2
  megatron: {bias_activation_fusion: false}
parallel: {tensor: 8}
generation:
  vllm: {max_num_seqs: 512}  # each takes a Mamba state
