defaults: grpo-small-hybrid-cpu.yaml
algorithm: {name: ppo, critic_warmup_steps: 2}
critic:
  optimizer: {lr: 2.0e-3}
