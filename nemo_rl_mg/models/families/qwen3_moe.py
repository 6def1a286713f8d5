from nemo_rl_mg.models.families import Family

FAMILY = Family(
    allows={
        "rope_type": ("default",),
        "use_sliding_window": (False,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    },
    has_embeddings_on_every_engine_stage=True,
)
