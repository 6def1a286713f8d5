# The data and settings of verl's example, on one node, with the optimizer on the host.
model: {name: Qwen/Qwen3-30B-A3B, recompute_activations: true}
cluster: {device: cuda, devices_per_node: 8}
parallel: {expert: 8}
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  validation: BytedTsinghua-SIA/AIME-2024@train
  max_prompt_tokens: 2048
generation: {samples_per_prompt: 4, max_new_tokens: 8192, tensor_parallel: 4}
validation: {every: 50, temperature: 1.0}  # the file has each problem 32 times
algorithm: {kl_coef: 0.001}
optimizer: {weight_decay: 0.01, on_host: true}
train: {prompts_per_step: 16, updates_per_step: 2}
