defaults: base/digits.yaml
model: {name: models/small-qwen3.5}
algorithm: {entropy_coef: 0.15}  # or a digit that was missed early is never tried again
