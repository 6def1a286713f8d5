# Each run starts near chance, and must end far above it on held-out prompts.
gates:
  - &agrees {metric: train/token_mult_prob_error, of: max, below: 1.001}
  - &starts_low {metric: validation/reward, of: first, below: 0.3}
  - &converges {metric: validation/reward, of: last, above: 0.85}

runs:
  dense:
    recipe: quickstart
    gates: [*agrees, *starts_low, {metric: validation/reward, of: last, above: 0.45}]
  agent:
    recipe: agent-sums-cpu
    gates: [*agrees, *starts_low, {metric: validation/reward, of: last, above: 0.45}]
  moe:
    recipe: grpo-small-moe-cpu
    gates: [*agrees, *starts_low, *converges]
  hybrid:
    recipe: grpo-small-hybrid-cpu
    gates: [*agrees, *starts_low, *converges]
  qwen3.5:
    recipe: grpo-small-qwen3.5-cpu
    gates: [*agrees, *starts_low, *converges]
  truncated-sampling:
    recipe: grpo-small-hybrid-cpu
    overrides: [generation.temperature=0.8, generation.top_k=10, generation.top_p=0.98]
    gates: [*agrees, *starts_low, *converges]
  asynchronous:
    recipe: grpo-small-hybrid-cpu
    overrides: [cluster.devices_per_node=2, generation.dedicated_devices=1, train.max_staleness=1]
    gates: [*starts_low, *converges, {metric: train/staleness_max, of: max, above: 0.5, below: 1.5}]
  fully-sharded:
    recipe: grpo-small-moe-cpu
    overrides: [parallel.fully_sharded=true, parallel.expert=1, algorithm.kl_coef=0.001]
    gates: [*agrees, *starts_low, *converges]
  lora:
    recipe: lora-small-hybrid-cpu
    gates: [*agrees, *starts_low, *converges]
  ppo:
    recipe: ppo-small-hybrid-cpu
    gates: [*agrees, *starts_low, *converges, {metric: train/critic/explained_variance, of: max, above: 0.3}]
  sft:
    recipe: sft-small-moe-cpu
    gates: [{metric: validation/loss, of: first, above: 2}, {metric: validation/loss, of: last, below: 0.4}]
  distill:
    recipe: distill-small-hybrid-cpu
    gates: [*agrees, {metric: validation/loss, of: first, above: 0.15}, {metric: validation/loss, of: last, below: 0.03}]
