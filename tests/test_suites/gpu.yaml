# None of these has run. The bounds on rewards and times are those of NeMo-RL's nightly suite, for its own recipes of
# the same settings. A recipe that it lacks is held only to the error.
gates:
  - &median_error {metric: train/token_mult_prob_error, of: median, below: 1.05}
  - &last_error {metric: train/token_mult_prob_error, of: last, below: 1.05}
  - &loose_error {metric: train/token_mult_prob_error, of: median, below: 1.1}
  - &nano_reward {metric: train/reward, of: last, above: 0.4}

runs:
  nano-v2-12b-1n8g:
    recipe: grpo-nano-v2-12b-1n8g
    overrides: [train.steps=30]
    gates: [*median_error, *last_error, *nano_reward, {metric: timing/train/total_step_time, of: last_five, below: 80}]
    has_run: false
  nano-v2-12b-2n8g:
    recipe: grpo-nano-v2-12b-2n8g
    overrides: [train.steps=30]
    gates: [*median_error, *last_error, *nano_reward, {metric: timing/train/total_step_time, of: last_five, below: 60}]
    has_run: false
  nano-v2-9b-1n8g:
    recipe: grpo-nano-v2-9b-1n8g
    overrides: [train.steps=30]
    gates: [*median_error, *last_error]
    has_run: false
  qwen3-30ba3b-8n8g:
    recipe: grpo-qwen3-30ba3b-8n8g
    overrides: [train.steps=30]
    gates:
      - *loose_error
      - {metric: train/reward, of: last, above: 0.43}
      - {metric: timing/train/total_step_time, of: last_five, below: 220}
    has_run: false
  qwen3-30ba3b-1n8g-offload:
    recipe: grpo-qwen3-30ba3b-1n8g-offload
    overrides: [train.steps=30]
    gates: [*loose_error]
    has_run: false
  qwen3-235ba22b-16n8g:
    recipe: grpo-qwen3-235ba22b-16n8g
    overrides: [train.steps=10]
    gates: [*loose_error]
    has_run: false
  deepseek-v3-64n8g:
    recipe: grpo-deepseek-v3-64n8g
    overrides: [train.steps=10]
    gates: [*loose_error]
    has_run: false
  llama3.2-1b-sampling:
    recipe: grpo-llama3.2-1b-1n8g-sampling
    gates:
      - *loose_error
      - {metric: train/token_mult_prob_error, of: last, below: 1.1}
      - {metric: train/reward, of: last, above: 0.1}
      - {metric: timing/train/total_step_time, of: last_five, below: 15}
    has_run: false
  llama3.2-1b-temp0.6:
    recipe: grpo-llama3.2-1b-1n8g-temp0.6
    gates: [*median_error, *last_error, {metric: timing/train/total_step_time, of: last_five, below: 10.5}]
    has_run: false
  qwen2.5-0.5b-gsm8k:
    recipe: grpo-qwen2.5-0.5b-gsm8k-1n1g
    gates: [*median_error]
    has_run: false
  calculator:
    recipe: calculator
    overrides: [train.steps=30]
    gates: [*median_error]
    has_run: false
  qwen3.5-35ba3b-2n8g:
    recipe: grpo-qwen3.5-35ba3b-2n8g
    overrides: [train.steps=30]
    gates: [*loose_error]
    has_run: false
  nemotron3-super-120b-8n8g:
    recipe: grpo-nemotron3-super-120b-8n8g
    overrides: [train.steps=10]
    gates: [*loose_error]
    has_run: false
  glm4.5-air-8n8g:
    recipe: grpo-glm4.5-air-8n8g
    overrides: [train.steps=10]
    gates: [*loose_error]
    has_run: false
  gpt-oss-20b-1n8g:
    recipe: grpo-gpt-oss-20b-1n8g
    overrides: [train.steps=30]
    gates: [*loose_error]
    has_run: false
