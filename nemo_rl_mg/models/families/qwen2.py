from nemo_rl_mg.models.families import Family

FAMILY = Family({"qwen2": "qwen2"}, has_windows=True)
