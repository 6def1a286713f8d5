from nemo_rl_mg.models.families import Family

FAMILY = Family(
    allows={
        "rope_type": ("default", "llama3"),
        # Megatron's Llama 3 scaling takes only the factor.
        "low_freq_factor": (1,),
        "high_freq_factor": (4,),
        "original_max_position_embeddings": (8192,),
    }
)
