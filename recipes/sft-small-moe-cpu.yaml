defaults: base/digits.yaml
model: {name: models/small-moe}
algorithm: {name: sft}
reward: null
generation: {max_new_tokens: 8}
optimizer: {lr: 3.0e-3}
