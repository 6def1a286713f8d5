# Its vision tower is not trained, and is exported as it came.
defaults: base/math.yaml
model: {name: Qwen/Qwen3.5-35B-A3B, recompute_activations: true}
cluster: {nodes: 2}
parallel: {expert: 16}
# A wider tensor group would copy the cache of the 2 key-value heads.
generation: {max_new_tokens: 4096, tensor_parallel: 2}
optimizer: {lr: 1.0e-6, warmup_start_lr: 1.0e-7}
