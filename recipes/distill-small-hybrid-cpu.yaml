# A hybrid learns the distribution of a random MoE.
defaults: base/digits.yaml
model: {name: models/small-hybrid}
algorithm: {name: distill, distill_top_k: 8}
teacher:
  model: {name: models/small-moe}
reward: null
