defaults: base/math.yaml
model: {name: Qwen/Qwen2.5-0.5B-Instruct}
cluster: {devices_per_node: 1}
data: {train: "openai/gsm8k:main", validation: "openai/gsm8k:main@test"}
train: {steps: 100}
