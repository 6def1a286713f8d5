from nemo_rl_mg.models.families import Family

FAMILY = Family({"qwen3": "qwen3"}, has_windows=True)
