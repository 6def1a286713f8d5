# A hybrid learns the distribution of a random MoE.
defaults: grpo-small-hybrid-cpu.yaml
algorithm: {name: distill, distill_top_k: 8}
teacher:
  model: {name: models/small-moe}
reward: null
