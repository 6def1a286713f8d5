defaults: base/math.yaml
model: {name: zai-org/GLM-4.5-Air, recompute_activations: true}
cluster: {nodes: 8}
parallel: {pipeline: 4, expert: 16}
# Whole experts, since an eighth of one is too narrow a matrix.
generation: {max_new_tokens: 4096, tensor_parallel: 8, expert_parallel: true}
optimizer: {lr: 1.0e-6, warmup_start_lr: 1.0e-7}
train: {prompts_per_step: 64}
