model:
  name: /tmp/format-1/model
  dtype: float32
  float32_head: false
  recompute_activations: false
  freeze_router: false
  router_dtype: float32
  router_aux_loss_coef: 0.0
  lora: null
  megatron: {}
cluster:
  device: cpu
  nodes: 1
  devices_per_node: 2
  address: null
  heartbeat_seconds: 120.0
  max_restarts: 3
parallel:
  tensor: 2
  pipeline: 1
  context: 1
  expert: 2
  expert_tensor: 1
  virtual_pipeline: 1
  layers_per_stage: null
  overlap_communication: true
data:
  train: /tmp/format-1/train.jsonl
  validation: /tmp/format-1/validation.jsonl
  prompt_column: null
  answer_column: null
  max_prompt_tokens: 64
  long_prompts: drop
  chat_template: true
  system_prompt: null
  prompt_template: null
  chat_template_options: {}
reward: /tmp/format-1/reward.py:digits
scoring:
  workers: auto
  timeout_seconds: 60.0
  max_failure_share: 0.5
environment:
  name: null
  options: {}
  max_turns: 8
  timeout_seconds: 300.0
generation:
  samples_per_prompt: 8
  temperature: 1.0
  top_p: 1.0
  top_k: null
  max_new_tokens: 8
  backend: transformers
  dedicated_devices: 0
  tensor_parallel: 1
  data_parallel: 1
  expert_parallel: false
  replay_routes: false
  replay_kept_set: false
  offload: false
  bucket_mib: 128.0
  vllm: {}
validation:
  samples_per_prompt: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
  every: 10
  pass_reward: 1.0
algorithm:
  name: grpo
  advantage: group
  leave_one_out: false
  divide_by_std: true
  discount: 1.0
  dynamic_sampling: false
  max_sampling_rounds: 10
  overlong_share: 0.0
  overlong_penalty: 1.0
  mask_truncated: false
  loss: clipped
  ratio: token
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  aggregation: token_mean
  entropy_coef: 0.0
  old_policy: trainer
  importance: truncate
  importance_level: token
  importance_min: 0.0
  importance_max: 2.0
  outlier_error: 2.0
  max_outlier_share: 0.5
  kl_coef: 0.05
  kl_in: loss
  kl_estimator: k3
  kl_gradient: plain
  kl_input_clamp: null
  kl_output_clamp: null
optimizer:
  lr: 0.003
  beta1: 0.9
  beta2: 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  min_lr: 0.0
  warmup_steps: 4
  warmup_start_lr: 0.0
train:
  steps: 3
  prompts_per_step: 4
  updates_per_step: 1
  tokens_per_microbatch: 2048
  packing: true
  share_prompts: true
  skip_idle_work: true
  max_staleness: 0
  time_limit_minutes: null
  seed: 0
output:
  dir: /tmp/format-1/run
  save_every: 2
  keep_last: 2
  keep_best: 1
  best_metric: validation/reward
  profile_step: null
  rollouts: none
tracking:
  tensorboard: false
  wandb: null
  mlflow: null
slurm:
  minutes: 240
  options: {}
  container_image: null
  container_mounts: []
