defaults: base/math.yaml
model: {name: Qwen/Qwen3-30B-A3B}
cluster: {nodes: 8}
parallel: {tensor: 4, pipeline: 4, expert: 4}
generation: {samples_per_prompt: 32, max_new_tokens: 4096, tensor_parallel: 4}
optimizer: {lr: 3.0e-7, warmup_steps: 50, warmup_start_lr: 3.0e-8}
train: {prompts_per_step: 64}
