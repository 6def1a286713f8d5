defaults: base/math.yaml
model: {name: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16, recompute_activations: true}
cluster: {nodes: 8}
parallel: {pipeline: 4, expert: 16}
generation: {max_new_tokens: 4096, tensor_parallel: 8}
optimizer: {lr: 1.0e-6, warmup_start_lr: 1.0e-7}
train: {prompts_per_step: 64}
