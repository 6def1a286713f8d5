# OpenMathInstruct-2 on one node, with the loss and the optimizer of NeMo-RL's recipes.
cluster: {device: cuda, devices_per_node: 8}
data:
  train: nvidia/OpenMathInstruct-2@train_1M
  prompt_template: "{prompt}\n\nWork it out in steps, and end with the answer in \\boxed{}."
  max_prompt_tokens: 512
generation: {samples_per_prompt: 16, max_new_tokens: 512}
algorithm:
  leave_one_out: true
  kl_coef: 0.01
  kl_gradient: score_function
  kl_input_clamp: 20
  kl_output_clamp: 10
optimizer: {lr: 5.0e-6, weight_decay: 0.01, warmup_steps: 13, warmup_start_lr: 5.0e-7}
train: {steps: 500, prompts_per_step: 32}
