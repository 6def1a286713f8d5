defaults: grpo-small-hybrid-cpu.yaml
model: {lora: {rank: 8}}
algorithm: {kl_coef: 0.001}
optimizer: {lr: 5.0e-3}
