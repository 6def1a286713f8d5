"""A small model with a multi-token prediction layer, and that layer in `transformers`, which loads few families' own.

The layer's blocks are the last ones of a deeper random model, and its other tensors are random too.
"""

import re

import torch

from tests.support import oracle
from tests.support.models import MODELS
from tests.support.quantised import rewritten

PARTS = ("embedding_norm", "hidden_norm", "projection", "final_norm")
DEEPSEEK = {
    "deeper": {"num_hidden_layers": 5},
    "blocks": {4: "model.layers.4"},
    "parts": [f"model.layers.4.{part}.weight" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
    "copies": {
        "model.layers.4.embed_tokens.weight": "model.embed_tokens.weight",
        "model.layers.4.shared_head.head.weight": "lm_head.weight",
    },
    "config": {"num_nextn_predict_layers": 1},
}
QWEN = {
    "deeper": {"num_hidden_layers": 8},  # whose last layer has full attention
    "blocks": {7: "mtp.layers.0"},
    "parts": [f"mtp.{part}.weight" for part in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")],
}
NEMOTRON = {
    "deeper": {"hybrid_override_pattern": MODELS["nemotron_3"][1]["hybrid_override_pattern"] + "*E"},
    "blocks": {5: "mtp.layers.0", 6: "mtp.layers.1"},
    "parts": [f"mtp.layers.{part}.weight" for part in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")],
    "config": {"num_nextn_predict_layers": 1},
}
LAYOUT_OF = {
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "glm4_moe_lite": DEEPSEEK,
    "glm_moe_dsa": DEEPSEEK,
    "qwen3_next": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "nemotron_3": NEMOTRON,
}


class WithMtp:
    def __init__(self, small_model, family, folder, **changes):
        self.layout = LAYOUT_OF[family]
        self.policy = small_model(family, **changes)
        self.deeper = small_model(family, seed=1, **changes | self.layout["deeper"])
        generator = torch.Generator().manual_seed(0)
        self.parts = {name: 1 + 0.2 * torch.randn(64, generator=generator) for name in PARTS}
        self.parts["projection"] = torch.randn(64, 128, generator=generator) / 12
        self.tensors = self._of_blocks(oracle.plain_weights(self.deeper)) | self._named(self.parts)
        weights = oracle.read_weights(self.policy)
        copies = {copy: weights[original] for copy, original in self.layout.get("copies", {}).items()}
        self.folder = rewritten(self.policy, folder, weights | self.tensors | copies, **self.layout.get("config", {}))

    def loss_and_gradients(self, batch):
        """The mean over all response tokens, of which those in a sequence's second place have no draft."""
        policy, deeper = oracle.load(self.policy), oracle.load(self.deeper)
        decoder = deeper.get_decoder()
        norm = next(module for name, module in decoder.named_children() if name in ("norm", "norm_f"))
        parts = {name: tensor.clone().requires_grad_() for name, tensor in self.parts.items()}

        def normalised(x, part):
            return torch.func.functional_call(norm, {"weight": parts[part]}, x)

        # The deeper model's own forward pass makes the masks and RoPE. Its blocks get our input, and its norm is ours.
        handed = {}
        first, last = min(self.layout["blocks"]), max(self.layout["blocks"])
        decoder.layers[first].register_forward_pre_hook(lambda _, args: (handed["input"], *args[1:]))
        decoder.layers[last].register_forward_hook(lambda _, __, output: handed.update(output=output))

        total = 0
        for ids, is_response in zip(
            *(x.split(batch.lengths.tolist()) for x in (batch.tokens.long(), batch.is_response)), strict=True
        ):
            with torch.no_grad():
                hidden = policy.get_decoder()(ids[None, :-2], use_cache=False)[0]
                embeddings = policy.get_input_embeddings()(ids[None, 1:-1])
            joined = torch.cat([normalised(embeddings, "embedding_norm"), normalised(hidden, "hidden_norm")], 2)
            handed["input"] = joined @ parts["projection"].T
            decoder(ids[None, :-2], use_cache=False)
            output = handed["output"][0] if isinstance(handed["output"], tuple) else handed["output"]
            logits = normalised(output, "final_norm")[0] @ policy.lm_head.weight.detach().T
            total = total + torch.nn.functional.cross_entropy(logits, ids[2:], reduction="none")[is_response[2:]].sum()
        loss = total / batch.response_tokens
        of_blocks = self._of_blocks(oracle.gradients(deeper, loss))
        return loss.item(), of_blocks | self._named({name: tensor.grad for name, tensor in parts.items()})

    def _named(self, parts):
        return {name: parts[part] for name, part in zip(self.layout["parts"], PARTS, strict=True)}

    def _of_blocks(self, tensors):
        matches = {name: re.fullmatch(r"\w+\.layers\.(\d+)\.(.+)", name) for name in tensors}
        blocks = self.layout["blocks"]
        return {
            f"{blocks[int(match[1])]}.{match[2]}": tensors[name]
            for name, match in matches.items()
            if match and int(match[1]) in blocks
        }
