defaults: base/digits.yaml
model: {name: models/small-hybrid}
algorithm: {entropy_coef: 0.15}  # or a digit that was missed early is never tried again
