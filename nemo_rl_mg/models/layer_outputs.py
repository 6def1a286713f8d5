"""The residual stream after each layer, for finding where two implementations of a model part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

EMBEDDINGS = ("embed_tokens", "embeddings")


def hugging_face_layers(model: nn.Module) -> dict[int, nn.Module]:
    """Of a model of `transformers` or vLLM. 0 is the embedding, and the layers count from 1."""
    backbone: Any = next(module for module in model.modules() if hasattr(module, "layers"))
    embedding = next(getattr(backbone, name) for name in EMBEDDINGS if hasattr(backbone, name))
    return dict(enumerate([embedding, *backbone.layers]))


@contextmanager
def recording(layers: dict[int, nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Gives what each layer first puts out meanwhile, as [tokens, H] in float32 on the host."""
    outputs: dict[int, Tensor] = {}

    def record(number: int, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        outputs.setdefault(number, _residual_stream(output).flatten(0, -2).cpu())

    with ExitStack() as exits:
        for number, layer in layers.items():
            hook = layer.register_forward_hook(partial(record, number))
            exits.callback(hook.remove)
        yield outputs


def _residual_stream(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """vLLM leaves adding a layer's result to the stream to the next norm, so it gives the two apart.

    A layer of `transformers` with sparse attention also gives its indexer's choices.
    """
    terms = output[:2] if isinstance(output, tuple) else (output,)
    first, *others = [term.detach().float() for term in terms if term is not None and term.is_floating_point()]
    return sum(others, start=first.clone())  # a copy, since the next layer may write over its input
