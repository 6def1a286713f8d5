from nemo_rl_mg.models.families import Family

FAMILY = Family({"llama": "llama"})
