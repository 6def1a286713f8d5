"""Learns which slices of a model's tensors an engine rank needs, by running its loader on tensors without values."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nemo_rl_mg.errors import RunError
from nemo_rl_mg.resharding.plan import Need
from nemo_rl_mg.resharding.slices import Box, Slice, TensorInfo, box_around, first_overlap, matrix_shape

Loader = Callable[[Iterator[tuple[str, Tensor]]], object]


def trace_loader(
    load: Loader, tensors: dict[str, TensorInfo], parameters: dict[str, Tensor], padding: dict[str, int]
) -> list[Need]:
    """Raises unless each element of the `parameters` is written exactly once. None is really written.

    `padding` is how many elements of a parameter need not be.
    """
    trace = _Trace(tensors)
    try:
        load(trace.placeholders())
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        shape = list(tensors[trace.current].shape)
        raise RunError(f"The engine can't load {trace.current} as {shape}: {error!r:.500}") from error
    for name, parameter in parameters.items():
        _check_writes(name, parameter, trace.writes[_memory_of(parameter)], padding.get(name, 0))
    return [_need(name, tensors[name], boxes) for name, boxes in trace.reads.items()]


class _Trace:
    def __init__(self, tensors: dict[str, TensorInfo]) -> None:
        self.tensors = tensors
        self.current = ""  # the tensor that the loader took last
        self.reads: dict[str, set[Box]] = defaultdict(set)
        self.writes: dict[int, list[Tensor]] = defaultdict(list)  # views of each parameter, by its memory

    def placeholders(self) -> Iterator[tuple[str, Tensor]]:
        for name, info in self.tensors.items():
            self.current = name
            yield name, _Placeholder(torch.empty(info.shape, dtype=info.dtype, device="meta"), name, self)


class _Placeholder(Tensor):
    """A view of the tensor `source`. Without one, it is something that the loader has computed from such views."""

    meta: Tensor
    source: str | None
    loader_trace: _Trace

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor, source: str | None, trace: _Trace) -> "_Placeholder":
        layout = meta.shape, meta.stride(), meta.storage_offset()
        self: Any = Tensor._make_wrapper_subclass(cls, *layout, dtype=meta.dtype, device=meta.device)
        self.meta = meta
        self.source = source
        self.loader_trace = trace
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator.is_view:
            viewed = args[0]
            result = operator(viewed.meta, *args[1:], **kwargs)
            if isinstance(result, Tensor):
                return _Placeholder(result, viewed.source, viewed.loader_trace)
            return [_Placeholder(view, viewed.source, viewed.loader_trace) for view in result]

        # Any other operator reads values.
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, _Placeholder)]
        trace = inputs[0].loader_trace
        for one in inputs:
            if one.source is not None and one.numel():
                _, columns = matrix_shape(trace.tensors[one.source].shape)
                trace.reads[one.source].add(box_around(one.meta, columns))

        destination = _destination(operator, args)
        if destination is None or isinstance(destination, _Placeholder):
            args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = torch.device("meta")
            return tree_map_only(Tensor, lambda result: _Placeholder(result, None, trace), operator(*args, **kwargs))
        if operator is torch.ops.aten.copy_.default and args[1].numel() != destination.numel():
            raise ValueError(f"It would be copied to a place of the shape {list(destination.shape)}.")
        trace.writes[_memory_of(destination)].append(destination)
        return destination if operator._schema.returns else None


def _destination(operator: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The argument that an operator writes to."""
    for declared, value in zip(operator._schema.arguments, args, strict=False):
        if declared.alias_info is not None and declared.alias_info.is_write:
            return value
    return None


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, _Placeholder) else tensor.to("meta")


def _memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor, on the meta device too, where none has an address."""
    return int(tensor.untyped_storage()._cdata)


def _check_writes(name: str, parameter: Tensor, views: list[Tensor], padding: int) -> None:
    _, columns = matrix_shape(parameter.shape)
    views = [view for view in views if view.numel()]
    # Views that take turns, such as of odd and even rows, have the same box. Only their count is checked.
    boxes = [box for view in views if (box := box_around(view, columns)).size == view.numel()]
    written = sum(view.numel() for view in views)
    overlap = first_overlap(boxes)
    if overlap or written > parameter.numel():
        raise RunError(f"The engine's {name}{overlap or ''} would be written twice.")
    if written < parameter.numel() - padding:
        raise RunError(f"The engine's {name} would not be loaded{_first_gap(parameter, boxes)}.")


def _first_gap(parameter: Tensor, boxes: list[Box]) -> str:
    """Such as " at [3, 0, 0]". In a stack of experts, the first index is the rank's own number for the expert."""
    row = 0
    for box in sorted(boxes):
        if box.top <= row:
            row = max(row, box.bottom)
    rows, columns = matrix_shape(parameter.shape)
    if not boxes or row == rows:
        return " whole" if boxes else ""
    index = torch.unravel_index(torch.tensor(row * columns, device="cpu"), parameter.shape)
    return f" at {[int(place) for place in index]}"


def _need(name: str, info: TensorInfo, boxes: set[Box]) -> Need:
    if first_overlap(boxes):  # rather than send some elements twice
        return [Slice(name, Box.whole(info.shape))]
    return [Slice(name, box) for box in sorted(boxes)]
