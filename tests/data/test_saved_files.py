"""Files as pandas, `datasets` and spreadsheets write them. Those libraries' own writers are the oracles."""

import csv
import json
import logging

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.python_literals import as_json
from nemo_rl_mg.errors import InputError
from tests.support.chats import POUR, assistant, user


def examples(file, *overrides):
    dataset = Dataset(load_recipe({"model": {"name": "a/b"}, "data": {"train": str(file)}}, overrides), "train")
    return [dataset[index] for index in range(len(dataset))]


def read(file, *overrides):
    return [(example.prompt, example.answer) for example in examples(file, *overrides)]


def write(file, text):
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


def by_pandas(method, **options):
    return lambda rows, file: getattr(pd.DataFrame(rows), method)(file, **options)


def by_datasets(method, **options):
    return lambda rows, file: getattr(datasets.Dataset.from_list(rows), method)(file, **options)


WRITERS = {
    "pandas.csv": by_pandas("to_csv"),
    "pandas.tsv": by_pandas("to_csv", sep="\t"),
    "pandas-excel.csv": by_pandas("to_csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "pandas-excel.txt": by_pandas("to_csv", sep="\t", index=False, encoding="utf-16", quoting=csv.QUOTE_ALL),
    "pandas.jsonl": by_pandas("to_json", orient="records", lines=True),
    "pandas.parquet": by_pandas("to_parquet"),
    "pandas.feather": by_pandas("to_feather"),
    **{f"pandas-{form}.json": by_pandas("to_json", orient=form) for form in ("columns", "index", "split", "table")},
    "pandas-records.json": by_pandas("to_json", orient="records"),
    "columns.json": lambda rows, file: file.write_text(json.dumps(pd.DataFrame(rows).to_dict("list"))),
    "datasets.csv": by_datasets("to_csv"),
    "datasets.jsonl": by_datasets("to_json"),
    "datasets.json": by_datasets("to_json", lines=False),
    "datasets.parquet": by_datasets("to_parquet"),
    "datasets-folder": by_datasets("save_to_disk"),
}
CONVERSATION = [{"role": "system", "content": "It's \"$\\frac{1}{2}$\"\n'}\n {'"}, user("Café\t😀")]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("count", [1, 3])
def test_verls_nested_columns_are_read_however_they_were_written(tmp_path, name, count):
    rows = [{"prompt": CONVERSATION, "reward_model": {"ground_truth": f"00{n}", "ids": [n, 2]}} for n in range(count)]
    WRITERS[name](rows, tmp_path / name)
    assert read(tmp_path / name) == [(CONVERSATION, f"00{n}") for n in range(count)]
    assert [example.row["reward_model"]["ids"] for example in examples(tmp_path / name)][-1] == [count - 1, 2]


PIECES = st.sampled_from([*"aé😀\"'\\,;|\t\n []{}=#", "nan", "007", "None", "\u2028", "\x85"])
TEXTS = st.lists(PIECES, min_size=1, max_size=5).map("".join).filter(str.strip)
PROMPTS = st.lists(TEXTS, min_size=1, max_size=3) | st.lists(
    st.lists(TEXTS.map(user), min_size=1, max_size=2), min_size=1, max_size=3
)


@given(name=st.sampled_from([name for name in WRITERS if name != "datasets-folder"]), prompts=PROMPTS, answer=TEXTS)
def test_any_rows_are_read_as_they_were_written(folder, name, prompts, answer):
    WRITERS[name]([{"prompt": prompt, "answer": answer} for prompt in prompts], folder / name)
    assert read(folder / name) == [(prompt, answer) for prompt in prompts]


@given(name=st.sampled_from([name for name in WRITERS if name.startswith("pandas")]), data=st.data())
def test_a_damaged_file_is_read_or_refused_by_its_name(folder, name, data):
    WRITERS[name]([{"prompt": CONVERSATION, "answer": "1"}] * 2, folder / name)
    content = bytearray((folder / name).read_bytes())
    for _ in range(2):
        position = data.draw(st.integers(0, len(content) - 1))
        content[position] = data.draw(st.sampled_from(b"\0\xff\n\t\"'\\,:[]{}("))
    end = data.draw(st.none() | st.integers(0, len(content)))
    try:
        rows = read(write(folder / name, bytes(content[:end])))
    except InputError as error:
        assert name in str(error)
    else:
        assert rows and all(prompt for prompt, _ in rows)


@pytest.mark.parametrize("word", [b"question", b"Which"])
def test_a_parquet_file_whose_text_is_not_utf8_is_refused(tmp_path, word):
    content = pd.DataFrame([{"question": "Which?", "answer": "1"}]).to_parquet(compression=None)
    with pytest.raises(InputError, match=r"a\.parquet can't be read as parquet"):
        read(write(tmp_path / "a.parquet", content.replace(word, b"\xff" + word[1:])))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
def test_what_python_prints_is_read_back(value):
    assert json.loads(as_json(repr(value))) == value


def test_what_numpy_prints_is_read_back_and_code_or_a_shortened_list_is_refused():
    printed = str(np.array([{"a": np.array([1.0, 2.5], np.float32), "b": np.array(["x", "y"])}, {"a": np.int64(3)}]))
    assert json.loads(as_json(printed)) == [{"a": [1.0, 2.5], "b": ["x", "y"]}, {"a": 3}]
    for text in (str(np.arange(2000)), "[{'role': print(1)}]", r"['\sqrt']", "[1]]"):
        with pytest.raises(ValueError, match=r"can't be read|not doubled"):
            as_json(text)


def test_a_tsv_file_that_quotes_no_cell_keeps_its_quotes(tmp_path):
    pairs = [('"Hi" has how many letters?', "2"), ('"Quoted"', '5"'), ('"Open, and; so | on', "3")]
    file = write(tmp_path / "a.tsv", "prompt\tanswer\n" + "".join(f"{prompt}\t{answer}\n" for prompt, answer in pairs))
    assert read(file) == pairs


def test_a_tsv_file_of_one_column_keeps_its_commas(tmp_path):
    assert read(write(tmp_path / "a.tsv", "prompt\nOne, two\n"), "reward=my.py:score") == [("One, two", None)]


def test_a_row_of_a_json_file_of_one_line_is_named_by_its_number(tmp_path):
    pd.DataFrame({"prompt": ["Q", "R"], "answer": [1, None]}).to_json(tmp_path / "a.json")
    with pytest.raises(InputError, match=r"a\.json, row 2: answer is empty"):
        read(tmp_path / "a.json")


def test_one_row_of_lists_is_no_table_and_text_like_a_list_stays_text(tmp_path, caplog):
    file = write(tmp_path / "a.json", json.dumps({"prompt": [user("Q")], "answer": ["7"]}))
    assert read(file) == [([user("Q")], ["7"])]
    pd.DataFrame([{"prompt": "[{'from': 1}] is what?", "answer": ["7", "8"]}]).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == [("[{'from': 1}] is what?", "['7', '8']")]
    assert "line 2: the answer \"['7', '8']\" is read as one text" in caplog.text


def test_a_saved_data_set_of_several_splits_and_a_workbook_are_refused_with_what_to_do(tmp_path):
    rows = datasets.Dataset.from_list([{"prompt": "Q", "answer": "1"}])
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "all")
    with pytest.raises(InputError, match=r"one of its splits, as in .*all/train"):
        read(tmp_path / "all")
    with pytest.raises(InputError, match="Save its sheet as CSV"):
        read(write(tmp_path / "a.xlsx", ""))


@pytest.mark.parametrize("name", ["pandas.jsonl", "pandas.csv", "datasets.csv", "datasets.parquet"])
def test_sharegpts_turns_are_messages(tmp_path, name):
    call = {"name": "pour", "arguments": {"cups": 2}}
    turns = [("human", "Tea?"), ("function_call", json.dumps(call)), ("observation", "Done"), ("gpt", "Here.")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "system": "S", "tools": [POUR]}
    WRITERS[name]([row], tmp_path / name)
    (example,) = examples(tmp_path / name, "algorithm.name=sft")
    assert example.prompt == [{"role": "system", "content": "S"}, user("Tea?")]
    calling = assistant(tool_calls=[{"type": "function", "function": call}])
    assert example.completion == [calling, {"role": "tool", "content": "Done"}, assistant("Here.")]
    assert example.tools == [POUR]


def test_an_unknown_speaker_is_refused_and_a_prompt_column_comes_before_a_conversation(tmp_path):
    row = {"conversations": [{"from": "narrator", "value": "Q"}], "answer": 1}
    with pytest.raises(InputError, match=r"line 1: conversations\[0\] is from 'narrator'"):
        read(write(tmp_path / "a.jsonl", json.dumps(row)))
    assert read(write(tmp_path / "a.jsonl", json.dumps(row | {"prompt": "P"}))) == [("P", 1)]


def answers_file(folder, delimiter, answers):
    pd.DataFrame({"question": "Q", "answer": answers}).to_csv(folder / "a.csv", sep=delimiter, index=False)
    return folder / "a.csv"


@pytest.mark.parametrize(
    ("delimiter", "written", "meant"),
    [
        (";", "0,125", "0.125"),
        (";", "1,250", "1.250"),
        (";", "1.250", "1250"),
        (",", "-3,5", "-3.5"),
        ("\t", "1.234,50 €", "1234.50 €"),
        (";", "1\u202f234,5%", "1234.5%"),
        (";", "1,5E-05", "1.5E-05"),
    ],
)
def test_a_number_that_may_have_a_decimal_comma_is_refused_until_the_recipe_says(tmp_path, delimiter, written, meant):
    file = answers_file(tmp_path, delimiter, ["7", written, "(1,2)"])
    with pytest.raises(InputError, match=r"line 3: .* decimal comma. Set data.decimal_comma"):
        read(file)
    assert [answer for _, answer in read(file, "data.decimal_comma=true")] == ["7", meant, "(1,2)"]
    assert read(file, "data.decimal_comma=false")[1] == read(file, "reward=my.py:score")[1] == ("Q", written)


@pytest.mark.parametrize(
    ("delimiter", "answers", "warns"),
    [(",", ["1,080", "1,2,3"], False), (";", ["1,080", "0.5"], False), (",", ["1,2", "0.5"], True)],
)
def test_a_file_with_decimal_points_is_read_as_it_is(tmp_path, caplog, delimiter, answers, warns):
    with caplog.at_level(logging.WARNING):
        assert [answer for _, answer in read(answers_file(tmp_path, delimiter, answers))] == answers
    assert ("decimal comma" in caplog.text) == warns


def test_a_decimal_comma_is_found_past_the_rows_that_are_checked_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_rl_mg.data.dataset.CHECKED_ROWS", 2)
    with pytest.raises(InputError, match="line 5"):
        read(answers_file(tmp_path, ";", ["1", "2", "3", "3,5"]))


@given(st.decimals(-(10**7), 10**7, places=3), st.sampled_from(["", ".", " "]))
def test_a_number_with_a_decimal_comma_is_never_taken_for_another_without_a_word(folder, number, separator):
    file = answers_file(folder, ";", [f"{number:,}".translate({ord(","): separator, ord("."): ","})])
    assert read(file, "data.decimal_comma=true") == [("Q", str(number))]
    with pytest.raises(InputError, match="decimal comma"):
        read(file)


def test_a_final_answer_is_found_in_one_pass_over_any_spaces(tmp_path):
    spaces = " " * 200_000
    answers = [f"Work\n#### {spaces}7{spaces}\n", f"Work\n#### {spaces}\nMore", f"Work\n#### 7{spaces}8"]
    file = write(tmp_path / "a.json", json.dumps([{"prompt": "Q", "answer": answer} for answer in answers]))
    assert [answer for _, answer in read(file)] == ["7", answers[1], f"7{spaces}8"]
