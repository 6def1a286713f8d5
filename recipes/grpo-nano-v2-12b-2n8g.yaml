defaults: grpo-nano-v2-12b-1n8g.yaml
cluster: {nodes: 2}
