# tables.py says what the sections mean.
name: NeMo-RL

carried:
  grpo:
    num_generations_per_prompt: [16, generation.samples_per_prompt]
    overlong_filtering: [false, algorithm.mask_truncated]
    seed: [42, train.seed]
  loss_fn:
    reference_policy_kl_penalty: [0.01, algorithm.kl_coef]
    reference_policy_kl_type: [k3, algorithm.kl_estimator]
    kl_input_clamp_value: [20, algorithm.kl_input_clamp]
    kl_output_clamp_value: [10, algorithm.kl_output_clamp]
    ratio_clip_min: [0.2, algorithm.clip_low]
    ratio_clip_max: [0.2, algorithm.clip_high]
    ratio_clip_c: [null, algorithm.dual_clip]
  data.shuffle: [true, data.shuffle]
  checkpointing.save_period: [10, output.save_every]
  cluster:
    gpus_per_node: [1, cluster.devices_per_node]
    num_nodes: [1, cluster.nodes]
  policy.model_name: [null, model.name]
  policy.dtensor_cfg:
    cpu_offload: [false, optimizer.on_host]
    activation_checkpointing: [false, model.recompute_activations]
  policy.optimizer.kwargs:
    lr: [5e-6, optimizer.lr]
    weight_decay: [0.01, optimizer.weight_decay]
    eps: [1e-8, optimizer.eps]
  policy.megatron_cfg:
    activation_checkpointing: [false, model.recompute_activations]
    fp32_lm_head: [false, model.float32_head]
    freeze_moe_router: [true, model.freeze_router]
    tensor_model_parallel_size: [1, parallel.tensor]
    pipeline_model_parallel_size: [1, parallel.pipeline]
    context_parallel_size: [1, parallel.context]
    expert_model_parallel_size: [1, parallel.expert]
    expert_tensor_parallel_size: [1, parallel.expert_tensor]
    optimizer:
      lr: [5e-6, optimizer.lr]
      adam_beta1: [0.9, optimizer.beta1]
      adam_beta2: [0.999, optimizer.beta2]
      adam_eps: [1e-8, optimizer.eps]
      optimizer_cpu_offload: [false, optimizer.on_host]
    scheduler:
      start_weight_decay: ["${..optimizer.weight_decay}", optimizer.weight_decay]
      lr_decay_style: [constant, optimizer.schedule]
      lr_warmup_iters: [13, optimizer.warmup_steps]
  policy.generation:
    temperature: [1.0, generation.temperature]
    top_p: [1.0, generation.top_p]
    top_k: [null, generation.top_k]
    vllm_cfg.gpu_memory_utilization: [null, generation.vllm.gpu_memory_utilization]
    vllm_cfg.enable_prefix_caching: [null, generation.vllm.enable_prefix_caching]

read:
  grpo:
    {num_prompts_per_step: 32, policy_training_start_step: 0, topk_logits_k: 64,
     max_num_epochs: 1, max_num_steps: 1000000, normalize_rewards: true, use_leave_one_out_baseline: true,
     val_period: 10, val_num_generations_per_prompt: 1, seq_logprob_error_threshold: null,
     use_dynamic_sampling: false, dynamic_sampling_max_gen_batches: 10, batch_multiplier: 1}
  grpo.adv_estimator:
    {name: grpo, gae_lambda: 0.95, gae_gamma: 1, gae_lambda_policy: null, gae_lambda_value: null,
     minus_baseline: true, normalize_rewards: "${..normalize_rewards}",
     use_leave_one_out_baseline: "${..use_leave_one_out_baseline}"}
  grpo.reward_shaping:
    {enabled: false, overlong_buffer_length: 128, overlong_buffer_penalty: 1,
     max_response_length: "${policy.max_total_sequence_length}"}
  grpo.reward_scaling: {enabled: false, source_min: 0, source_max: 1, target_min: 0, target_max: 1}
  grpo.async_grpo: {enabled: false, max_trajectory_age_steps: 1}
  loss_fn:
    {token_level_loss: true, sequence_level_importance_ratios: false, use_cispo: false, use_kl_in_reward: false,
     disable_ppo_ratio: false, force_on_policy_ratio: false, use_on_policy_kl_approximation: false,
     use_importance_sampling_correction: false, truncated_importance_sampling_type: tis,
     truncated_importance_sampling_ratio: null, truncated_importance_sampling_ratio_min: null, kl_type: mixed}
  value_loss_fn: {scale: 1, cliprange: null}
  teacher: {model_name: null, precision: bfloat16}
  checkpointing: {enabled: true, keep_top_k: 3, metric_name: "val:accuracy", checkpoint_must_save_by: null}
  policy:
    {tokenizer: {name: null, chat_template: default},
     precision: bfloat16, train_global_batch_size: 512, max_total_sequence_length: 512,
     max_grad_norm: 1.0, scheduler: null, optimizer.kwargs.betas: [0.9, 0.999]}
  policy.sequence_packing: {enabled: false, train_mb_tokens: "${..max_total_sequence_length}"}
  policy.dynamic_batching: {enabled: false, train_mb_tokens: "${..max_total_sequence_length}"}
  policy.dtensor_cfg:
    {enabled: true, tensor_parallel_size: 1, context_parallel_size: 1, expert_parallel_size: 1,
     lora_cfg: {enabled: false, dim: 8, alpha: 32, target_modules: null, exclude_modules: null}}
  policy.megatron_cfg:
    {enabled: false, moe_router_dtype: fp64, moe_router_load_balancing_type: none, moe_aux_loss_coeff: null,
     moe_router_bias_update_rate: 0, mtp_num_layers: 0, mtp_loss_scaling_factor: 0, mtp_detach_heads: false,
     peft: {enabled: false, dim: 8, alpha: 32, target_modules: null, exclude_modules: null},
     fp8_cfg: {enabled: false, fp8: e4m3, fp8_recipe: blockwise}}
  policy.megatron_cfg.optimizer: {min_lr: 5e-7, weight_decay: 0.01, clip_grad: "${policy.max_grad_norm}"}
  policy.megatron_cfg.scheduler: {end_weight_decay: "${.start_weight_decay}", lr_decay_iters: null, lr_warmup_init: 0}
  policy.generation:
    {backend: vllm, max_new_tokens: null, val_temperature: "${.temperature}", val_top_p: "${.top_p}",
     val_top_k: "${.top_k}", stop_strings: null}
  policy.generation.vllm_cfg:
    {precision: null, max_model_len: null, enforce_eager: false, tensor_parallel_size: 1, expert_parallel_size: 1,
     pipeline_parallel_size: 1, enable_expert_parallel: false}
  policy.generation.colocated: {enabled: true, resources: {gpus_per_node: null, num_nodes: null}}
  data: {max_input_seq_length: null, default.dataset_name: ResponseDataset}

only:
  each sample is trained on once:
    grpo.ppo_epochs|critic_ppo_epochs: [1]
  GAE has one lambda here, and its advantages are whitened:
    grpo.adv_estimator: {length_adaptive_alpha: [0], normalize_advantages: [true]}
  a critic starts from its model, with a new head:
    grpo.warm_start_value_checkpoint: [null]
  LoRA is plain here, with no dropout, and starts from no adapter:
    policy.megatron_cfg.peft: {dropout: [0], lora_B_init_method: [zero], restore_from: [null]}
    policy.dtensor_cfg.lora_cfg: {dropout: [0], restore_from: [null]}
  only text is trained on here, with no images, video or audio:
    policy.is_vlm: [false]
  a row's system message is among its messages, and its tools are in its column `tools`:
    data: {"*system_key": [null], "*tool_key": [tools]}
  advantages are not clipped or replaced here:
    grpo.advantage_clip_low|advantage_clip_high|invalid_tool_call_advantage|malformed_thinking_advantage: [null]
  a run does not stop at a validation score:
    grpo.stop_at_validation_metric|stop_at_validation_threshold: [null]
  this needs a reward function of your own:
    grpo.reward_shaping.stop_properly_penalty_coef: [null]
    reward_penalties.penalize_*: [false]
    data.*env_name: [math, dapo]
  this needs an environment of your own:
    grpo.max_rollout_turns: [1]
    env.should_use_nemo_gym: [false]
  the loss has no such term here:
    loss_fn.positive_example_nll_weight: [0]
    on_policy_distillation.enabled: [false]
    policy.draft.enabled: [false]
    loss_fn.seq_logprob_error_in_loss: [false]
    policy.hf_config_overrides.router_aux_loss_coef: [0]
  every weight is trained:
    policy.megatron_cfg.freeze_config.freeze_language_model: [false]
  the only quantisation here is FP8 of the matrices, which vLLM scales by blocks:
    policy|teacher.quant_cfg: [null]
    policy.generation:
      quant_cfg: [null]
      real_quant: [false]
      vllm_cfg.is_mx: [false]
      vllm_cfg.kv_cache_dtype: [auto]
      vllm_kwargs.quantization: [null]
  the optimizer is AdamW, with constant weight decay:
    policy.optimizer.name: [torch.optim.AdamW]
    policy.megatron_cfg:
      optimizer.optimizer: [adam]
      optimizer.fp16: [false]
  a response ends only at the model's own end tokens, or at stop_strings:
    policy.generation.stop_token_ids: [null]
  log-probs are those of the distribution that was sampled:
    policy.generation.vllm_cfg.logprobs_mode: [processed_logprobs]
  prompts are drawn from one pool:
    data.use_multiple_dataloader: [false]
  a row is a problem and its answer here:
    data.*processor: [math_hf_data_processor, sft_processor]
  for asynchronous training, use grpo.async_grpo:
    async_rl: [null]

switches:
  policy.megatron_cfg: policy.megatron_cfg.enabled
  policy.dtensor_cfg|optimizer|scheduler: "!policy.megatron_cfg.enabled"
  policy.megatron_cfg.peft: policy.megatron_cfg.peft.enabled
  policy.megatron_cfg.fp8_cfg: policy.megatron_cfg.fp8_cfg.enabled
  policy.dtensor_cfg.lora_cfg: policy.dtensor_cfg.lora_cfg.enabled
  policy.draft: policy.draft.enabled
  policy.generation.vllm_kwargs: policy.generation.backend=vllm
  grpo.reward_shaping: grpo.reward_shaping.enabled
  grpo.reward_scaling: grpo.reward_scaling.enabled
  grpo.async_grpo: grpo.async_grpo.enabled
  on_policy_distillation: on_policy_distillation.enabled
  env.nemo_gym: env.should_use_nemo_gym

no_effect:
  "": logger data_plane env teacher
  loss_fn: mixed_kl_weight zero_outside_topk metrics_level enable_torch_compile
  checkpointing: checkpoint_dir higher_is_better model_save_format save_consolidated save_optimizer
  grpo: >
    val_start_at val_at_start val_at_end max_val_samples val_batch_size skip_reference_policy_logprobs_calculation
    async_grpo.max_generation_failures|in_flight_weight_updates|recompute_kv_cache_after_weight_updates
    async_grpo.warmup_generation_lead_steps|drop_incomplete_targets_on_restore val_batches val_*_batch_size
  reward_penalties: token_ids
  cluster: master_port_range_* segment_size
  data: >
    num_workers train|validation|default.seed train|validation.*.seed validation.repeat validation.*.repeat
    default.prompt_file|system_prompt_file|input_key|output_key|split|split_validation_size
    train|validation.data_path validation.split_validation_size add_bos add_eos add_generation_prompt
    *use_preserving_dataset
  policy: >
    train_micro_batch_size generation_batch_size logprob_batch_size logprob_chunk_size offload_optimizer_for_logprob
    make_sequence_length_divisible_by refit_buffer_size_gb sequence_packing dynamic_batching router_replay
    tokenizer.use_fastokens|chat_template_kwargs optimizer.kwargs.foreach|fused disable_modelopt_layer_spec
    quant_calib_data|quant_calib_size|quant_batch_size|quant_sequence_length draft
    offload_*_refit megatron_recipe reward_model_cfg
  policy.dtensor_cfg: >
    _v2 sequence_parallel custom_parallel_plan automodel_kwargs env_vars clear_cache_every_n_steps lora_cfg
    checkpoint deterministic
  policy.megatron_cfg: >
    checkpoint env_vars converter_type force_reconvert_from_hf empty_unused_memory_level *_fusion use_fused_*
    fused_linear_logprobs_chunk_size cuda_graph_* recompute_* fine_grained_activation_offloading offload_modules
    num_layers_in_*_pipeline_stage pipeline_dtype sequence_parallel defer_fp32_logits attention_backend
    use_gloo_process_groups distributed_data_parallel_config mtp_use_repeated_layer
    flash_attention_version reuse_logits_storage manual_gc* distributed_timeout_minutes
    moe_per_layer_logging moe_enable_deepep moe_token_dispatcher_type moe_shared_expert_overlap moe_grouped_gemm
    moe_flex_dispatcher_backend moe_hybridep_* moe_router_enable_expert_bias freeze_config.freeze_vision_*
    do_not_average_loss cp_normalize calculate_per_token_loss scale_loss_by_dp_cp_size peft fp8_cfg
    optimizer.bf16|params_dtype|sgd_momentum|use_distributed_optimizer|use_precision_aware_optimizer
    optimizer.optimizer_offload_fraction|overlap_cpu_optimizer_d2h_h2d
    scheduler.weight_decay_incr_style|override_opt_param_scheduler
  policy.generation: >
    lora_refit_mode port_range_* refit_* real_quant_* mcore_generation_config trtllm_* dynamo_cfg sglang_*
    vllm_kwargs.speculative_config|tokenizer
  policy.generation.vllm_cfg: >
    async_engine use_tqdm use_deep_gemm num_*_layers_in_bf16 *metrics_logger* http_* zmq_*
    env_vars expose_http_server skip_tokenizer_init reasoning_parser_plugin quantization_ignored_layer_kws
    reset_encoder_cache_after_weight_update fp32_lm_head refit_with_reload_api distributed_executor_backend
    flat_logprobs output_loop_yield_budget_ms
