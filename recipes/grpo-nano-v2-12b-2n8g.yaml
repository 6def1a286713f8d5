defaults: grpo-nano-v2-12b-1n8g.yaml
model: {recompute_activations: true}
cluster: {nodes: 2}
parallel: {tensor: 1, fully_sharded: true}
