from nemo_rl_mg.models.families import Family

FAMILY = Family(
    {"qwen3_moe": "qwen3_moe"},
    allows={"decoder_sparse_step": (1,), "mlp_only_layers": ([],), "norm_topk_prob": (True, False)},
    has_windows=True,
    has_embeddings_on_every_engine_stage=True,
)
