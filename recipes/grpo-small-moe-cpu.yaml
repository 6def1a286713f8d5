defaults: base/digits.yaml
model: {name: models/small-moe}
cluster: {devices_per_node: 2}
parallel: {expert: 2}
algorithm: {entropy_coef: 0.15}  # or a digit that was missed early is never tried again
