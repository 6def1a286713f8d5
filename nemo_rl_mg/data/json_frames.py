"""The rows of a table that is written as one JSON object, as by pandas' `to_json` in each of its orients."""

from typing import Any

from nemo_rl_mg.data.rows import HeaderTest, Row


def rows_of_frame(whole: Row, is_header: HeaderTest) -> list[Row] | None:
    """None if it is no table, but one row."""
    data = whole.get("data")
    if isinstance(data, list) and not is_header(list(whole)):
        names = whole.get("columns")
        if _all_are(dict, data):  # "table": {"schema": ..., "data": [{"prompt": "Q"}]}
            return data
        if isinstance(names, list) and _all_are(list, data) and all(len(cells) == len(names) for cells in data):
            # "split": {"columns": ["prompt"], "data": [["Q"]]}
            return [dict(zip(map(str, names), cells, strict=True)) for cells in data]

    values = list(whole.values())
    if _all_are(dict, values) and _is_numbered(whole):  # "index": {"0": {"prompt": "Q"}}
        return values
    if _all_are(dict, values) and all(map(_is_numbered, values)):  # "columns": {"prompt": {"0": "Q"}}
        labels = dict.fromkeys(label for column in values for label in column)
        return [{name: column.get(label) for name, column in whole.items()} for label in labels]
    if _all_are(list, values) and len({len(column) for column in values}) == 1:  # {"prompt": ["Q"]}
        prompts = [prompt for name, column in whole.items() if is_header([name]) for prompt in column]
        if prompts and not _all_are(dict, prompts):  # or they are the messages of one row
            return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return None


def _all_are(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _is_numbered(mapping: Row) -> bool:
    return bool(mapping) and all(key.isdigit() for key in mapping)
