"""The folder that a model starts from, as plain tensors, however it is laid out or quantised."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open
from torch import Tensor

from nemo_rl_mg.compat.cache import cached
from nemo_rl_mg.config.schema import Model
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.files import write_text
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.configs import ModelConfig, config_of
from nemo_rl_mg.models.folder import StoredTensor, stored_tensors
from nemo_rl_mg.models.names import View, is_draft, plain_views, renamed
from nemo_rl_mg.models.quantisation import Weight, weights_of
from nemo_rl_mg.resharding.slices import Box, matrix_shape

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
COMPARED_BYTES = 16 << 20  # at a time, of the head and the embedding


class Source:
    """It reads the files' headers only once it is asked for a tensor."""

    def __init__(self, model: Model, has_mtp: bool = False) -> None:
        self._model = model
        self._declared = config_of(model)  # before the tensors have been looked at
        self.mtp_names = self._declared.mtp_names if has_mtp else None
        self.folder = hub.fetch(model.name)
        self.family = self._declared.family
        self._layers = self._declared.shape.layers

    @cached_property
    def config(self) -> ModelConfig:
        """`transformers` does not tie a head that is stored with values of its own, whatever the config says."""
        config = self._declared
        overrides = self._model.config_overrides
        if config.values.get("tie_word_embeddings") and "tie_word_embeddings" not in overrides and self._has_own_head():
            return config_of(self._model.replace(config_overrides=overrides | {"tie_word_embeddings": False}))
        return config

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """All that it stores, by their stored names."""
        return weights_of(self._stored, self._declared.quantisation)

    @cached_property
    def views(self) -> dict[str, View]:
        """The plain tensors that are imported. The rest are towers, draft layers, RoPE tables and a head's copy."""
        views = {
            name: view
            for name, view in self._all_views.items()
            if self.is_imported(name) and not name.endswith(".inv_freq")
        }
        if self._is_tied and HEAD in views:
            head = views.pop(HEAD)
            if not self._embedding_name():  # either will do
                views[EMBEDDING] = head
        return views

    @property
    def spare_head(self) -> str | None:
        """The stored name of a tied embedding's copy, which training leaves out of date."""
        if self._is_tied and HEAD in self._all_views and self._embedding_name():
            return self._all_views[HEAD].source
        return None

    @property
    def mtp_copies(self) -> dict[str, str]:
        """The stored tensors of an imported draft layer that repeat plain ones, and which those are."""
        copies = self.mtp_names.copies if self.mtp_names else {}
        return {
            self._all_views[copy].source: original
            for copy, original in copies.items()
            if copy in self._all_views and original in self.views
        }

    def is_imported(self, name: str) -> bool:
        return not is_draft(name, self._layers) or bool(self.mtp_names and self.mtp_names.has(name))

    def check(self) -> None:
        """Refuses tensors that can't be read. The driver calls it, before any worker starts."""
        if not self.views:
            raise InputError(f"model.name: {self.folder} has no weights of a text model.")
        if self.mtp_names and f"{self.mtp_names.projection}.weight" not in self.views:
            raise InputError(
                f"model.name has no multi-token prediction layer: {self.mtp_names.projection}.weight is missing."
            )

    def file_of(self, name: str) -> Path:
        """Of a plain tensor."""
        weight = self.weights[self.views[name].source]
        return self._stored[weight.stored_names[0]].file

    @contextmanager
    def reading(self) -> Iterator["Reader"]:
        """Files are mapped. The pages that are read take memory until this ends, and so do some around them."""
        with ExitStack() as exits:
            yield Reader(self.weights, self.views, self._stored, exits)

    def plain_tensor(self, name: str) -> Tensor:
        shape = self.views[name].shape
        with self.reading() as reader:
            return reader.plain(name, Box.whole(shape)).reshape(shape)

    def text_state(self) -> dict[str, Tensor]:
        """The policy's tensors as `transformers` loads a text model's: dequantised, with any stacks left whole."""
        names = {view.source: name for name, view in self.views.items()}
        state = {}
        with self.reading() as reader:
            for source, plain_name in names.items():
                is_stack = self.views[plain_name].expert is not None
                shape = self.weights[source].shape
                name = renamed(source, self.family) if is_stack else plain_name
                state[name] = reader.stored(source, Box.whole(shape)).reshape(shape)
        return state

    def text_folder(self, parent: Path) -> Path:
        """Has the text model's config.json alone, for vLLM. Its path is part of the key of vLLM's compile cache."""
        text = json.dumps(self.config.for_vllm(), indent=2)

        def write(folder: Path) -> None:
            write_text(folder / "config.json", text)

        return cached(parent / xxhash.xxh3_64_hexdigest(text.encode()), write)

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return stored_tensors(self.folder)

    @cached_property
    def _all_views(self) -> dict[str, View]:
        # The bridge maps an untested family's stacks itself.
        family = self.family if self.family.is_tested else replace(self.family, stacks={})
        return plain_views({name: weight.shape for name, weight in self.weights.items()}, family)

    @property
    def _is_tied(self) -> bool:
        return bool(self.config.values.get("tie_word_embeddings"))

    def _embedding_name(self) -> str | None:
        endings = ("embed_tokens.weight", "embeddings.weight")
        return next((name for name in self._all_views if name.endswith(endings)), None)

    def _has_own_head(self) -> bool:
        head = self._all_views.get(HEAD)
        embedding = self._all_views.get(self._embedding_name() or "")
        if head is None or embedding is None:
            return False
        if head.shape != embedding.shape:
            return True
        whole = Box.whole(head.shape)
        for box in whole.split(whole.right * self.weights[head.source].dtype.itemsize, COMPARED_BYTES):
            with ExitStack() as exits:
                reader = Reader(self.weights, self._all_views, self._stored, exits)
                if not reader.stored(head.source, box).float().equal(reader.stored(embedding.source, box).float()):
                    return True
        return False


class Reader:
    """Gives matrices, which may be views of a mapped file."""

    def __init__(
        self, weights: dict[str, Weight], views: dict[str, View], stored: dict[str, StoredTensor], exits: ExitStack
    ) -> None:
        self._weights = weights
        self._views = views
        self._stored = stored
        self._exits = exits
        self._files: dict[Path, Any] = {}

    def plain(self, name: str, box: Box) -> Tensor:
        view = self._views[name]
        if view.expert is None:
            return self.stored(view.source, box)
        (expert,) = self._values(view.source, slice(view.expert, view.expert + 1))
        return box.of(view.take(expert).reshape(matrix_shape(view.shape)))

    def stored(self, name: str, box: Box) -> Tensor:
        weight = self._weights[name]
        if weight.dequantise is None:
            return box.of(self._tensor(name).view(matrix_shape(weight.shape)))
        # Only the first dimension can be cut. In a stack [4, 10, H], the rows 12:25 are in the experts 1:3.
        rows_each = math.prod(weight.shape[1:-1])
        part = slice(box.top // rows_each, math.ceil(box.bottom / rows_each))
        matrix = self._values(name, part).flatten(0, -2)
        skipped = part.start * rows_each
        return matrix[box.top - skipped : box.bottom - skipped, box.left : box.right]

    def _values(self, name: str, part: slice) -> Tensor:
        """A slice of a weight's first dimension."""
        weight = self._weights[name]
        if weight.dequantise is None:
            return self._tensor(name)[part]
        values, scales = map(self._tensor, weight.stored_names)
        return weight.dequantise(part, values, scales)

    def _tensor(self, stored_name: str) -> Tensor:
        file = self._stored[stored_name].file
        if file not in self._files:
            self._files[file] = self._exits.enter_context(safe_open(file, "pt"))
        tensor: Tensor = self._files[file].get_tensor(stored_name)
        return tensor
