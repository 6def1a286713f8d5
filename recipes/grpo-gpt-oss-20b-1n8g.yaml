# The published experts are in MXFP4. They are trained, sampled from and exported in bfloat16.
defaults: base/math.yaml
model: {name: openai/gpt-oss-20b, recompute_activations: true}
parallel: {expert: 8}
generation: {max_new_tokens: 4096, tensor_parallel: 2}
optimizer: {lr: 1.0e-6, warmup_start_lr: 1.0e-7}
