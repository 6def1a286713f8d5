# tables.py says what the sections mean.
name: verl

carried:
  data:
    train_files: [null, data.train]
    train_batch_size: [1024, train.prompts_per_step]
    max_prompt_length: [512, data.max_prompt_tokens]
    shuffle: [true, data.shuffle]
  trainer:
    nnodes: [1, cluster.nodes]
    n_gpus_per_node: [8, cluster.devices_per_node]
  actor_rollout_ref.model.path: [null, model.name]
  actor_rollout_ref.actor:
    entropy_coeff: [0, algorithm.entropy_coef]
    optim.lr: [1e-6, optimizer.lr]
    optim.weight_decay: [0.01, optimizer.weight_decay]
    optim.override_optimizer_config.eps: [null, optimizer.eps]
    optim.override_optimizer_config.adam_eps: [null, optimizer.eps]
  actor_rollout_ref.rollout:
    n: [1, generation.samples_per_prompt]
    temperature: [1.0, generation.temperature]
    top_p: [1.0, generation.top_p]
    top_k: [-1, generation.top_k]
    gpu_memory_utilization: [null, generation.vllm.gpu_memory_utilization]
    max_num_batched_tokens: [null, generation.vllm.max_num_batched_tokens]
    max_num_seqs: [null, generation.vllm.max_num_seqs]
    enable_chunked_prefill: [null, generation.vllm.enable_chunked_prefill]
    enable_prefix_caching: [null, generation.vllm.enable_prefix_caching]

read:
  model_engine: null
  data:
    {val_files: null, prompt_key: prompt, filter_overlong_prompts: false, truncation: error, gen_batch_size: null,
     seed: null, max_response_length: 512, max_length: 1024, messages_key: messages}
  trainer:
    {total_epochs: 30, total_training_steps: null, test_freq: -1, val_before_train: true, save_freq: -1,
     max_actor_ckpt_to_keep: null, logger: null, project_name: null, experiment_name: null, seed: 1}
  algorithm:
    {adv_estimator: gae, norm_adv_by_std_in_grpo: true, gamma: 1.0, lam: 1.0, use_kl_in_reward: false, kl_penalty: kl,
     kl_ctrl.kl_coef: 0.001, filter_groups: {enable: false, max_num_gen_batches: 0},
     rollout_correction: {rollout_is: null, rollout_is_threshold: 2.0, bypass_mode: false}}
  critic.cliprange_value: 0.5
  distillation:
    {enabled: false, distillation_loss: {loss_mode: k3, topk: 32, use_task_rewards: true},
     teacher_models.teacher_model: {model_path: null, inference.tensor_model_parallel_size: 2}}
  actor_rollout_ref.model:
    {enable_gradient_checkpointing: true, tokenizer_path: null, custom_chat_template: null,
     lora_rank: 0, lora_alpha: 16, target_modules: all-linear, exclude_modules: null,
     lora: {rank: 0, alpha: 32, target_modules: [linear_qkv, linear_proj, linear_fc1, linear_fc2],
            exclude_modules: null},
     mtp: {enable: false, enable_train: false, enable_rollout: false, detach_encoder: false, num_speculative_tokens: 1}}
  actor_rollout_ref.actor:
    {strategy: fsdp, ppo_mini_batch_size: 256, use_dynamic_bsz: false, ppo_max_token_len_per_gpu: 16384,
     clip_ratio: 0.2, clip_ratio_low: 0.2, clip_ratio_high: 0.2, clip_ratio_c: 3.0, policy_loss.loss_mode: vanilla,
     loss_agg_mode: token-mean, loss_scale_factor: null, use_kl_loss: false, kl_loss_coef: 0.001,
     kl_loss_type: low_var_kl, tis_imp_ratio_cap: -1, grad_clip: 1.0, ulysses_sequence_parallel_size: 1}
  actor_rollout_ref.actor.optim:
    {betas: [0.9, 0.999], clip_grad: 1.0, lr_warmup_steps: -1, lr_warmup_steps_ratio: 0, lr_scheduler_type: null,
     warmup_style: null, min_lr_ratio: 0, lr_decay_style: null, lr_decay_steps: null, lr_warmup_init: 0, min_lr: 0,
     lr_start: 0, lr_min: 0}
  actor_rollout_ref.actor.megatron:
    {tensor_model_parallel_size: 1, pipeline_model_parallel_size: 1, virtual_pipeline_model_parallel_size: null,
     context_parallel_size: 1, expert_model_parallel_size: 1, expert_tensor_parallel_size: null,
     use_megatron_fsdp: false}
  actor_rollout_ref.actor.veomni: {ulysses_parallel_size: 1, expert_parallel_size: 1}
  actor_rollout_ref.rollout:
    {name: vllm, tensor_model_parallel_size: 2, data_parallel_size: 1, expert_parallel_size: 1, enforce_eager: false,
     quantization: null, response_length: null, pipeline_model_parallel_size: 1,
     val_kwargs: {n: 1, do_sample: false, temperature: 0, top_p: 1.0, top_k: -1}}

only:
  each sample is trained on once:
    actor_rollout_ref.actor.ppo_epochs: [1]
  the optimizer is AdamW, with constant weight decay:
    actor_rollout_ref.actor.optim:
      optimizer: [AdamW, adamw, adam]
      weight_decay_incr_style: [constant]
  the rate falls once, over the whole run:
    actor_rollout_ref.actor.optim: {num_cycles: [0.5], lr_decay_ratio: [1]}
  the mean is chosen by loss_agg_mode:
    actor_rollout_ref.actor.use_token_level_loss: [true]
  the KL coefficient is constant here:
    algorithm.kl_ctrl.type: [fixed]
  samples are not rejected or reweighted in that way here:
    algorithm.use_pf_ppo: [false]
    algorithm.rollout_correction:
      rollout_rs|rollout_token_veto_threshold: [null]
      rollout_is_batch_normalize|score_centering|use_policy_gradient: [false]
      loss_type: [ppo_clip]
  only algorithm.adv_estimator=gae has a critic here:
    critic.enable: [false]
    trainer.critic_warmup: [0]
  this needs a reward function of your own:
    reward_model.enable: [false]
    reward.reward_manager.source: [register]
    reward_model.reward_loop_*: [null]
    reward.reward_model.enable: [false]
    reward|reward_model.sandbox_fusion.url: [null]
    sandbox_fusion.url: [null]
    data.reward_fn_key: [data_source]
  this needs an environment of your own:
    actor_rollout_ref.rollout:
      multi_turn.enable: [false]
      agent.default_agent_loop: [single_turn_agent]
      agent.custom_async_server.path: [null]
    data.tool_config_path|function_tool_path: [null]
  only text is trained on here, with no images, video or audio:
    data.image_key|video_key|audio_key: [null]
  LoRA is plain here, with no dropout, and starts from no adapter:
    actor_rollout_ref.model:
      lora.type: [lora]
      lora.dropout: [0]
      lora.lora_B_init_method: [zero]
      lora.adapter_path: [null]
      lora_adapter_path: [null]
  a row's tools are in its column `tools`, and the template's variables are the same for all rows:
    data: {tools_key: [tools], enable_thinking_key: [enable_thinking], enable_thinking_default: [none]}
  the model is used as it is, so change a copy of it:
    actor_rollout_ref.model:
      override_config.attn_implementation: [flash_attention_2, flash_attention_3, sdpa, eager]
      override_config.*_dropout|*_pdrop: [0]
      override_config.moe_config.freeze_moe_router: [false]
      hf_config_path|external_lib: [null]
    actor_rollout_ref.actor.megatron.override_mcore_model_config: [null]
    data.tokenizer: [null]
  the reference is the initial model:
    actor_rollout_ref.ref.model.path: [null]
  training and generation are in bfloat16 or FP8:
    actor_rollout_ref.actor.fsdp_config|megatron.dtype: [bfloat16]
    actor_rollout_ref.actor.megatron.override_transformer_config.fp4: [null]
    actor_rollout_ref.actor.qat.enable: [false]
    actor_rollout_ref.actor.fsdp_config|megatron.qat.enable: [false]
    actor_rollout_ref.actor.veomni.qat_implementation: [none]
    actor_rollout_ref.rollout:
      dtype: [bfloat16]
      quantization_config_file: [null]
      engine_kwargs.vllm.quantization: [null]
  responses are sampled, up to data.max_response_length or the model's end token:
    actor_rollout_ref.rollout:
      {do_sample: [true], ignore_eos: [false], over_sample_rate: [0], skip_rollout: [false]}
    skip.*.enable: [false]
  prompts are drawn from one pool, of all the rows:
    data.train_max_samples: [-1]
    data.custom_cls|datagen.path: [null]
    data.sampler.class_path: [null]
  a run starts from the model, or goes on from a checkpoint of its own:
    trainer.resume_from_path: [null]
    actor_rollout_ref.actor.veomni.load_checkpoint_path: [null]
    trainer.val_only: [false]
  for asynchronous training, set generation.dedicated_devices and train.max_staleness afterwards:
    actor_rollout_ref.hybrid_engine: [true]
    actor_rollout_ref.rollout.nnodes: [0]
    trainer.v1.trainer_mode: [sync]
  it runs on NVIDIA GPUs:
    trainer.device: [cuda]

switches:
  algorithm.kl_ctrl: algorithm.use_kl_in_reward
  algorithm.filter_groups: algorithm.filter_groups.enable
  actor_rollout_ref.rollout.multi_turn: actor_rollout_ref.rollout.multi_turn.enable
  actor_rollout_ref.rollout.engine_kwargs.vllm: actor_rollout_ref.rollout.name=vllm
  actor_rollout_ref.model.mtp: actor_rollout_ref.model.mtp.enable
  distillation: distillation.enabled

no_effect:
  "": >
    global_profiler ray_kwargs ray_init transfer_queue hydra critic sandbox_fusion skip
    custom_reward_function.path|name|reward_kwargs|overlong_buffer reward.custom_reward_function.path|name|reward_kwargs
  reward|reward_model: >
    num_workers launch_reward_fn_async use_reward_loop sandbox_fusion overlong_buffer reward_kwargs.max_resp_len
    reward_kwargs.overlong_buffer_cfg reward_model reward_manager.module model rollout
    micro_batch_size* enable_resource_pool n_gpus_per_node nnodes profiler
  algorithm: >
    pf_ppo kl_ctrl.horizon|target_kl filter_groups.metric|max_inflight_gen_batches
    rollout_correction.rollout_rs_threshold
  distillation: >
    n_gpus_per_node nnodes teacher_key teacher_models.teacher_model.key|num_replicas|inference
    distillation_loss.distillation_loss_coef|*_clamp|use_policy_gradient|policy_loss_mode|clip_ratio*|*chunked_topk*
  data: >
    val_batch_size val_max_samples validation_shuffle return_* dataloader_num_workers filter_overlong_prompts_workers
    use_shm trust_remote_code image_patch_size mm_processor_kwargs custom_cls|datagen.name sampler.class_name
    micro_batch_size* pad_mode balance_dp_token num_workers ignore_input_ids_mismatch
  trainer: >
    default_local_dir default_hdfs_dir rollout_data_dir validation_data_dir log_val_generations balance_batch
    resume_mode del_local_ckpt_after_load max_critic_ckpt_to_keep use_legacy_worker_impl use_v1 v1 esi_redundant_time
    ray_wait_register_center_timeout *profile* *nsight_options checkpoint_callback_class
  actor_rollout_ref: nccl_timeout profiler ref
  actor_rollout_ref.model: >
    use_remove_padding use_shm use_liger use_fused_kernels fused_kernel_options tiled_mlp trust_remote_code mtp
    enable_activation_offload lora override_config.moe_config
  actor_rollout_ref.actor: >
    ppo_micro_batch_size ppo_micro_batch_size_per_gpu shuffle data_loader_seed use_torch_compile use_fused_kernels
    use_remove_padding use_prefix_grouper pad_to_length calculate_entropy entropy_from_logits_* entropy_checkpointing
    checkpoint profiler router_replay load_weight freeze_vision_tower tau_pos tau_neg
    policy_loss.clip_cov_*|kl_cov_ratio|ppo_kl_coef|dro_beta rollout_n calculate_sum_pi_squared qat forward_micro_*
    forward_max_token_len_per_gpu nccl_timeout
  actor_rollout_ref.actor.fsdp_config|veomni: >
    param_offload grad_offload optimizer_offload offload_policy enable_fsdp_offload fsdp_size strategy wrap_policy
    reshard_after_forward forward_prefetch model_dtype use_orig_params seed full_determinism use_torch_compile entropy_*
    ulysses_sequence_parallel_size mixed_precision init_device enable_full_shard ckpt_manager *_implementation
    *activation_offload* pad_to_length* router_replay qat turbo_config forward_only use_no_sync_* enable_reentrant
    force_use_huggingface basic_modules
  actor_rollout_ref.actor.optim: >
    total_training_steps optimizer_impl zero_indexed_step lr_wsd_* use_checkpoint_opt_param_scheduler
    use_precision_aware_optimizer *_dtype muon_* use_layer_wise_distributed_optimizer
    override_optimizer_config.optimizer_offload_fraction|overlap_*|use_precision_aware_optimizer|fused|foreach
    override_optimizer_config.fp8_recipe|*_dtype
  actor_rollout_ref.actor.megatron: >
    param_offload grad_offload optimizer_offload sequence_parallel use_distributed_optimizer use_dist_checkpointing
    dist_checkpointing_* seed override_ddp_config use_mbridge vanilla_mbridge use_remove_padding router_replay
    dist_ckpt_* distrib_optim_* dynamic_context_parallel max_seqlen_per_dp_cp_rank entropy_* pad_* forward_only qat
  actor_rollout_ref.actor.megatron.override_transformer_config: >
    recompute_* *_fusion attention_backend use_flash_attn num_layers_in_* account_for_* persist_layer_norm
    pipeline_model_parallel_layout deallocate_pipeline_outputs moe_enable_deepep moe_token_dispatcher_type
    moe_grouped_gemm moe_shared_expert_overlap moe_flex_dispatcher_backend moe_hybridep_* moe_router_load_balancing_type
    moe_router_enable_expert_bias use_fused_* use_te_rng_tracker cuda_graph_* calculate_per_token_loss init_method_std
    mtp_* keep_mtp_spec_in_bf16 fp8_recipe fp8_param sequence_parallel
  actor_rollout_ref.rollout: >
    mode load_format free_cache_engine max_model_len prompt_length log_prob_* calculate_log_probs disable_log_stats
    cudagraph_capture_sizes multi_stage_wake_up layered_summon scheduling_policy seed
    update_weights_bucket_megabytes checkpoint_engine skip_tokenizer_init enable_rollout_routing_replay
    logprobs_mode moe_tensor_parallel_size moe_load_balance_metrics_interval enable_sleep_mode full_determinism
    n_gpus_per_node router_config_path disaggregation mtp qat limit_images
    agent.num_workers|agent_loop_config_path|custom_async_server multi_turn trace profiler prometheus
    engine_kwargs.sglang|trtllm
    engine_kwargs.vllm.swap_space|disable_mm_preprocessor_cache
