"""A model's layers and embeddings, before any layout splits them."""

import functools
import json
from collections import Counter

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.families import family_of
from nemo_rl_mg.resolve.memory.blocks import Config, Weight, layers_of


class Architecture:
    def __init__(self, config: Config) -> None:
        self.family = family_of(config)
        config = config.get("text_config", config)
        self.layers = layers_of(config)
        self.hidden_size: int = config["hidden_size"]
        self.max_tokens: int = config["max_position_embeddings"]
        self.experts_per_token: int = config.get("num_experts_per_tok", 0)
        self.is_tied: bool = config.get("tie_word_embeddings", False)
        self.embedding = Weight(config["vocab_size"], self.hidden_size, "rows", "embedding")
        self.embeddings = 1 if self.is_tied else 2  # the output layer has the same shape
        self.final_norm = Weight(self.hidden_size)

        self.weight_counts = Counter({self.embedding: self.embeddings, self.final_norm: 1})
        for layer in self.layers:
            self.weight_counts.update(layer.weight_counts)

    def parameters(self, kind: str | None = None) -> int:
        """All of them, or those of one kind."""
        counts = self.weight_counts.items()
        return sum(weight.size * count for weight, count in counts if kind is None or weight.kind == kind)


def architecture_of(model_name: str) -> Architecture:
    try:
        return _from_json(json.dumps(hub.read_config(model_name)))
    except KeyError as error:
        raise InputError(f"model.name: a plan needs {error.args[0]} in its config.json.") from error


@functools.lru_cache(maxsize=8)  # a search plans many layouts of a model, which may have 50,000 weights
def _from_json(config: str) -> Architecture:
    return Architecture(json.loads(config))
