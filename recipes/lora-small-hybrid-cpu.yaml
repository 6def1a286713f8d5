defaults: grpo-small-hybrid-cpu.yaml
model: {lora: {rank: 8}}
algorithm: {kl_coef: 0.001}
optimizer: {lr: 1.0e-2}
