# The published weights are in FP8. They are trained, sampled from and exported in bfloat16.
defaults: base/math.yaml
model: {name: deepseek-ai/DeepSeek-V3, recompute_activations: true}
cluster: {nodes: 64}
parallel: {pipeline: 8, expert: 32}
generation:
  samples_per_prompt: 32
  max_new_tokens: 4096
  # A replica takes eight nodes. Each rank of a tensor group has its own copy of the latent cache.
  tensor_parallel: 4
  data_parallel: 16
  expert_parallel: true
optimizer: {lr: 3.0e-7, warmup_steps: 50, warmup_start_lr: 3.0e-8}
train: {prompts_per_step: 256}
