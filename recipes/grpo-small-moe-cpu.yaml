defaults: base/digits.yaml
model: {name: models/small-moe}
cluster: {devices_per_node: 2}
parallel: {expert: 2}
