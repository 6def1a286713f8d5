from nemo_rl_mg.models.families import Family

FAMILY = Family({"mistral": "mistral"}, has_windows=True)
