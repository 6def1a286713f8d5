defaults: base/math.yaml
model: {name: Qwen/Qwen3-235B-A22B, recompute_activations: true}
cluster: {nodes: 16}
parallel: {pipeline: 8, expert: 16}
generation:
  samples_per_prompt: 32
  max_new_tokens: 8192
  # A replica takes two nodes. A wider tensor group would copy the cache of the 4 key-value heads.
  tensor_parallel: 4
  data_parallel: 4
  expert_parallel: true
optimizer: {lr: 3.0e-7, warmup_steps: 50, warmup_start_lr: 3.0e-8}
train: {prompts_per_step: 64}
