"""A tensor that holds, in the place of each value, its address in one of this rank's parameters.

The bridge's export of such a tensor shows where each element of the parameter goes. It takes little memory, since an
address is the sum of one number for the row and one for the column. A matrix [2, 3] has the rows 0 and 3, and the
columns 0, 1 and 2. An operator that moves whole rows runs on the rows' numbers alone.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nemo_rl_mg.resharding.slices import Box, matrix_shape

aten = torch.ops.aten

ELSEWHERE = -(1 << 40)  # added to the addresses of another rank's elements, which makes them negative
UNCHANGING = (aten.alias.default, aten.detach.default, aten.clone.default)
RESHAPING = (aten.view.default, aten._unsafe_view.default)
# Operators that move elements along one dimension, and the place of that among their arguments. By default it is 0.
DIMENSION_ARGUMENT = {
    aten.cat.default: 1,
    aten.select.int: 1,
    aten.slice.Tensor: 1,
    aten.split.Tensor: 2,
    aten.split_with_sizes.default: 2,
}


class NotASlice(Exception):
    """An operator changes values, or moves them in a way that rows and columns can't describe."""


class Addresses(Tensor):
    rows: Tensor  # [..., 1]; or, without columns, the whole address of each element
    columns: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, rows: Tensor, columns: Tensor | None, dtype: torch.dtype) -> "Addresses":
        shape = rows.shape if columns is None else (*rows.shape[:-1], len(columns))
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=rows.device)
        self.rows = rows
        self.columns = columns
        return self

    @classmethod
    def of(cls, parameter: Tensor) -> "Addresses":
        if parameter.ndim < 2:
            return cls(torch.arange(parameter.numel()).view(parameter.shape), None, parameter.dtype)
        rows, columns = matrix_shape(parameter.shape)
        starts = torch.arange(rows) * columns
        return cls(starts.view(*parameter.shape[:-1], 1), torch.arange(columns), parameter.dtype)

    def elsewhere(self) -> "Addresses":
        """The same part of the parameter of another tensor-parallel rank."""
        return Addresses(self.rows + ELSEWHERE, self.columns, self.dtype)

    def own_boxes(self, parameter: Tensor) -> Iterator[tuple[Box, Box]]:
        """Each rectangle of this rank's elements: where it is in this tensor, and where in the parameter."""
        if (self.ndim < 2) != (self.columns is None):
            raise NotASlice("A vector has become a matrix, or a matrix a vector.")
        _, width = matrix_shape(parameter.shape)
        rows = self.rows.flatten()
        columns = torch.zeros(1, dtype=torch.long) if self.columns is None else self.columns
        row_runs = _runs(rows, is_own=rows + columns.max() >= 0, step=width)
        column_runs = _runs(columns, is_own=columns + rows.max() >= 0, step=1)
        for top, bottom in row_runs:
            for left, right in column_runs:
                row, column = divmod(int(rows[top] + columns[left]), width)
                if column + right - left > width:
                    raise NotASlice("A row is made of several of the parameter's.")
                yield Box(top, bottom, left, right), Box(row, row + bottom - top, column, column + right - left)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        inputs = args[0] if operator is aten.cat.default else [args[0]]
        if not all(isinstance(tensor, Addresses) for tensor in inputs):
            raise NotASlice(operator)
        first, others = inputs[0], args[1:]
        keeps_dtype = operator is aten._to_copy.default and (kwargs or {}).get("dtype") in (None, first.dtype)

        if operator in UNCHANGING or keeps_dtype:
            return first._with_rows(first.rows)
        if operator in RESHAPING:
            return first._reshaped(*others)
        if operator is aten.index.Tensor and (first.columns is None or len(others[0]) < first.ndim):
            return first._with_rows(operator(first.rows, *others))
        if operator not in DIMENSION_ARGUMENT:
            raise NotASlice(operator)

        place = DIMENSION_ARGUMENT[operator]
        dimension = args[place] if len(args) > place else 0
        is_along_columns = first.columns is not None and dimension % first.ndim == first.ndim - 1
        if operator is aten.cat.default:
            return _join_columns(inputs) if is_along_columns else _join_rows(inputs, dimension)
        if not is_along_columns:
            return _each(operator(first.rows, *others), first._with_rows)
        if operator is aten.select.int:
            raise NotASlice("It takes a single column.")
        on_columns = [first.columns, *args[1:place], 0, *args[place + 1 :]]
        return _each(operator(*on_columns), lambda columns: Addresses(first.rows, columns, first.dtype))

    def _with_rows(self, rows: Tensor) -> "Addresses":
        return Addresses(rows, self.columns, self.dtype)

    def _reshaped(self, shape: list[int]) -> "Addresses":
        if self.columns is None:
            return self._with_rows(self.rows.reshape(shape))
        *leading, last = torch.empty(self.shape, device="meta").view(shape).shape  # with no −1 in it
        if last != len(self.columns):
            raise NotASlice("It changes the length of a row.")
        return self._with_rows(self.rows.reshape(*leading, 1))


def _each(result: Any, wrap: Any) -> Any:
    return wrap(result) if isinstance(result, Tensor) else [wrap(tensor) for tensor in result]


def _join_rows(parts: list[Addresses], dimension: int) -> Addresses:
    columns = parts[0].columns
    if columns is not None and not all(part.columns is not None and columns.equal(part.columns) for part in parts):
        raise NotASlice("It joins rows that have different columns.")
    return parts[0]._with_rows(torch.cat([part.rows for part in parts], dimension))


def _join_columns(parts: list[Addresses]) -> Addresses:
    """Each part's rows must be the first part's plus a constant, which then goes into its columns."""
    columns = []
    for part in parts:
        differences = (part.rows - parts[0].rows).unique()
        if part.columns is None or len(differences) > 1:
            raise NotASlice("It joins columns that have different rows.")
        columns.append(part.columns + differences)
    return Addresses(parts[0].rows, torch.cat(columns), parts[0].dtype)


def _runs(addresses: Tensor, is_own: Tensor, step: int) -> list[tuple[int, int]]:
    """The stretches of own addresses that rise by `step`. By 1, [4, 5, −9, 6, 0, 1] has 0:2, 3:4 and 4:6."""
    breaks = (addresses.diff() != step).nonzero().flatten() + 1
    bounds = [0, *breaks.tolist(), len(addresses)]
    return [(start, stop) for start, stop in itertools.pairwise(bounds) if is_own[start]]
