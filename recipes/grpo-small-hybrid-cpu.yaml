defaults: base/digits.yaml
model: {name: models/small-hybrid}
