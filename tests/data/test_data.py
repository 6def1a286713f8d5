import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.prompts import Prompts
from nemo_rl_mg.errors import InputError
from tests.support.models import TEMPLATE, save_tokenizer

PAIRS = [("Bond's number?", "007"), ('Price, in "€";\nplease', "1.50"), ("Café: 1,000 + 0", "1,000")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
MESSAGES = [{"role": "user", "content": "Q"}]


def recipe_for(train, **data):
    return load_recipe({"model": {"name": "a/b"}, "data": {"train": train, **data}})


def read(file, **data):
    dataset = Dataset(recipe_for(file if isinstance(file, list) else str(file), **data), "train")
    return [(dataset[index].prompt, dataset[index].answer) for index in range(len(dataset))]


def as_csv(rows=PAIRS, header=("prompt", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def as_parquet(rows, **options):
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    buffer = io.BytesIO()
    pq.write_table(table, buffer, **options)
    return buffer.getvalue()


SAVED = {
    "clean.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "unended.jsonl": JSONL.strip(),
    "list.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.csv.xz": lzma.compress(as_csv().encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.parquet": as_parquet(ROWS, row_group_size=2),
    "categories.parquet": as_parquet(
        pa.table({name: pa.array(row[name] for row in ROWS).dictionary_encode() for name in ROWS[0]})
    ),
    "clean.csv": as_csv(),
    "excel.csv": "\ufeffsep=;\n" + as_csv(delimiter=";").replace("\r\n", "\n").replace("\n", "\r\n") + ";\r\n\r\n",
    "titled.csv": "Prompt\nMy sums, 2026\n,\n" + as_csv(header=("Question ", " ANSWER")),
    "padded.csv": as_csv([(*pair, "") for pair in PAIRS], ("prompt", "answer", ""), quoting=csv.QUOTE_ALL),
    "spaced.csv": "prompt, answer\n" + "".join(f"{as_csv([], [p]).strip()}, {as_csv([], [a])}" for p, a in PAIRS),
    "joined.csv": as_csv(PAIRS[:1]) + "\ufeff" + as_csv(PAIRS[1:]),
    "unicode.tsv": as_csv(delimiter="\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_prompts_and_answers_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
    assert read(tmp_path / name) == PAIRS


@pytest.mark.parametrize(
    ("row", "prompt", "found"),
    [
        (
            {
                "data_source": "s",
                "prompt": MESSAGES,
                "reward_model": {"ground_truth": "7"},
                "extra_info": {"answer": "x"},
            },
            MESSAGES,
            "reward_model.ground_truth",
        ),
        ({"question": "Q", "answer": "3 + 4 = 7\n#### 7"}, "Q", "question"),
        (
            {"problem": "Q", "generated_solution": "x", "expected_answer": "7", "problem_source": "s"},
            "Q",
            "problem_source",
        ),
        ({"prompt": MESSAGES, "solution": "7"}, MESSAGES, "solution"),
        ({"problem": "Q", "solution": "x", "answer": "7"}, "Q", "answer"),
        ({"prompt": "Q", "label": "7", "metadata": {"a": 1}}, "Q", "label"),
    ],
)
def test_a_common_layout_is_known_by_its_columns(tmp_path, caplog, row, prompt, found):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    (tmp_path / "a.parquet").write_bytes(as_parquet([row]))
    (tmp_path / "b.csv").write_text(as_csv([cells], row))
    with caplog.at_level(logging.INFO):
        assert read([str(tmp_path / "*.parquet"), str(tmp_path / "b.csv")]) == [(prompt, "7")] * 2
    (line,) = caplog.messages
    assert f'"{found}"' in line
    assert "1 repeat an earlier prompt" in line


def test_an_ambiguous_file_lists_the_candidates_and_a_named_column_settles_it(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text(json.dumps({"question": "Q", "problem": "P", "info": {"gold": 7}}))
    with pytest.raises(InputError, match=r"could be question or problem. Name one in data.prompt_column"):
        read(file)
    with pytest.raises(InputError, match=r"Did you mean info.gold"):
        read(file, prompt_column="Problem", answer_column="info.gld")
    assert read(file, prompt_column="Problem", answer_column="info.gold") == [("P", 7)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + "\n{broken\n", "line 5: this is not JSON"),
        ("a.jsonl", JSONL + "[1]\n", "line 4: a row must be an object"),
        ("a.jsonl", JSONL + '{"prompt": "Q"}', "line 4: answer is empty"),
        ("a.jsonl", JSONL + '{"prompt": " ", "answer": 1}', "line 4: prompt must be text"),
        ("a.jsonl", JSONL + '{"prompt": [{"from": "human"}], "answer": 1}', "line 4: prompt must be text"),
        ("a.jsonl", '{"a":' + "[" * 40 + "]" * 40 + "}", "line 1: a row may nest at most 32"),
        ("a.jsonl", "[" * 1_000_000, "line 1: a row may nest at most 32"),
        ("a.jsonl.gz", gzip.compress(b"x" * 20_000_000, 1, mtime=0), "line 1: a row may have at most"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "can't be read"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl", json.dumps(ROWS, indent=1), r"one list, name it \.json"),
        ("a.json", json.dumps(ROWS, indent=1)[:-30], "cut short"),
        ("a.json", json.dumps([*ROWS, {"answer": 1}], indent=1), "line 14: prompt must be"),
        ("a.csv", as_csv().encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", as_csv() + "1, or 2?,3\r\n", "line 6: it has 3 cells"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2\n', "line 2"),
        ("a.csv", "prompt,answer,answer\nQ,1,2\n", "two columns are called answer"),
        ("a.csv", "text;gold\nQ;1\n", "Its columns are text, gold"),
        ("a.parquet", b"PAR1", "can't be read as parquet"),
        ("a.parquet", as_parquet([*ROWS * 100, {"prompt": None, "answer": "1"}]), "row 301: prompt must be"),
        ("a.pdf", b"", "must end in"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as error:
        read(tmp_path / name)
    assert name in str(error.value)


def test_a_name_that_is_no_file_goes_to_the_datasets_library(tmp_path, monkeypatch):
    """Which takes `owner/name` from a folder of that name before it asks the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "owner/sums").mkdir(parents=True)
    (tmp_path / "owner/sums/test.parquet").write_bytes(as_parquet(ROWS))
    assert read("owner/sums@test[1:]") == PAIRS[1:]
    with pytest.raises(InputError, match=r"there is no file data/absent.jsonl"):
        read("data/absent.jsonl")


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: data/a.parquet}
  - {split: train_1M, path: data/b.parquet}
  - {split: test, path: data/c.parquet}
dataset_info:
  config_name: main
  features: [{name: prompt, dtype: string}, {name: answer, dtype: string}]
  splits:
  - {name: train, num_examples: 3, num_bytes: 1000000000000000000}
  - {name: train_1M, num_examples: 3, num_bytes: 100}
  - {name: test, num_examples: 2, num_bytes: 100}
  download_size: 100
  dataset_size: 1000000000000000200
  size_in_bytes: 1000000000000000300
---
"""


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    """The data set owner/sums, whose train split is damaged and would fit on no disk."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    folder = tmp_path / "owner/sums"
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    (folder / "data/a.parquet").write_bytes(b"damaged")
    (folder / "data/b.parquet").write_bytes(as_parquet(ROWS))
    (folder / "data/c.parquet").write_bytes(as_parquet(ROWS[:2]))
    return folder


def leave_only_the_cache(folder):
    """As if it had come from the hub, whose data sets are cached under their owner's name too."""
    shutil.rmtree(folder)
    for cached in list(folder.parents[1].glob("cache/**/sums")):
        cached.rename(cached.with_name("owner___sums"))


SPLITS = {
    "owner/sums@train_1M": PAIRS,
    "owner/sums:main@test": PAIRS[:2],
    "owner/sums@train_1M[:1]": PAIRS[:1],
    "owner/sums@test[50%:]": PAIRS[1:2],
    "owner/sums@test+train_1M": PAIRS[:2] + PAIRS,
    "owner/sums@train_1M[-1:] + test[:0] + train_1M[:2]": PAIRS[-1:] + PAIRS[:2],
}


def test_only_the_splits_that_are_named_are_prepared_and_they_are_found_offline(hub_folder):
    assert {name: read(name) for name in SPLITS} == SPLITS
    leave_only_the_cache(hub_folder)
    assert {name: read(name) for name in SPLITS} == SPLITS
    with pytest.raises(InputError, match="the hub did not give it"):
        read("owner/sums@train")


def test_a_split_with_fewer_rows_than_its_card_says_is_refused(hub_folder):
    (hub_folder / "data/c.parquet").write_bytes(as_parquet(ROWS[:1]))
    with pytest.raises(InputError, match=r"num_examples=2.*num_examples=1"):
        read("owner/sums@test")


def test_a_wrong_split_is_refused_with_the_list_of_splits(hub_folder):
    with pytest.raises(InputError, match=r"no split tests. Its splits are train, train_1M, test. Did you mean test\?"):
        read("owner/sums@train_1M+tests[:1]")
    with pytest.raises(InputError, match="neither a split nor a slice"):
        read("owner/sums@../test")


def test_a_data_set_that_was_cached_whole_is_found_offline(hub_folder):
    (hub_folder / "README.md").write_text(CARD[: CARD.index("dataset_info")] + "---\n")
    (hub_folder / "data/a.parquet").write_bytes(as_parquet(ROWS[:1]))
    datasets.load_dataset("owner/sums")
    leave_only_the_cache(hub_folder)
    assert read("owner/sums") == PAIRS[:1]
    assert read("owner/sums@test[1:]+train") == PAIRS[1:2] + PAIRS[:1]
    assert read("owner/sums@all") == PAIRS[:1] + PAIRS + PAIRS[:2]
    with pytest.raises(InputError, match="Its splits are train, train_1M, test"):
        read("owner/sums@validation")


@pytest.fixture
def prompts_from(tmp_path):
    def make(rows, longest=100, template=TEMPLATE, adds_bos=False, **data):
        save_tokenizer(tmp_path, template, adds_bos)
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": row, "answer": 1}) + "\n" for row in rows))
        recipe = recipe_for(str(tmp_path / "rows.jsonl"), **data)
        return Prompts(Dataset(recipe, "train"), Chat(tmp_path, recipe.data), recipe, longest, None)

    return make


@pytest.mark.parametrize(
    ("text", "options", "count"),
    [
        ("Q", {"template": "{{ bos_token }}" + TEMPLATE}, 1),
        ("Q", {}, 0),
        ("Q", {"chat_template": False}, 1),
        ("<s>Q", {"chat_template": False}, 1),
    ],
)
def test_a_prompt_never_has_two_bos_tokens(prompts_from, text, options, count):
    assert prompts_from([text], adds_bos=True, **options).draw(0).ids.tolist().count(1) == count


def test_only_the_words_that_were_asked_for_are_added(prompts_from):
    def text(row, **options):
        prompts = prompts_from([row], template=TEMPLATE + "{{ mood }}", **options)
        return prompts._chat.decode(prompts.draw(0).ids)

    assert text("{x} {{ y }}") == "u:{x} {{ y }};a:"
    options = {"system_prompt": "S", "prompt_template": r"{prompt} \boxed{}", "chat_template_options": {"mood": "!"}}
    assert text("Q", **options) == r"s:S;u:Q \boxed{};a:!"
    assert text([{"role": "system", "content": "own"}, *MESSAGES], system_prompt="S") == "s:own;u:Q;a:"


def test_a_long_prompt_is_dropped_or_refused_and_never_cut(prompts_from):
    assert [prompt.example.prompt for prompt in prompts_from(["a", "b" * 9, "c"], longest=8)] == ["a", "c"]
    with pytest.raises(InputError, match="line 2: its prompt has 14 tokens"):
        list(prompts_from(["a", "b" * 9], longest=8, long_prompts="refuse"))
    with pytest.raises(InputError, match="no prompt fits"):
        prompts_from(["b" * 9], longest=8).draw(0)


def test_each_epoch_has_every_row_once_and_equal_prompts_stay_apart(prompts_from):
    prompts = prompts_from([*"aabbccdd"])
    drawn = [prompts.draw(position) for position in range(16)]
    epochs = ["".join(prompt.example.prompt for prompt in drawn[start : start + 8]) for start in (0, 8)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*"aabbccdd"]
    assert epochs[0] != epochs[1]
    assert len({prompt.position for prompt in drawn}) == 16


def test_a_stream_that_is_opened_at_any_step_goes_on_with_the_same_prompts(prompts_from):
    """8 prompts, 4 a step and 3 epochs, so every other step starts at an epoch's end."""

    def drawn_from(position):
        prompts = prompts_from([*"abcdefgh"])
        return [prompts.draw(later).example.prompt for later in range(position, 24)]

    uninterrupted = drawn_from(0)
    assert sorted(uninterrupted) == sorted("abcdefgh" * 3)
    for position in range(4, 24, 4):
        assert drawn_from(position) == uninterrupted[position:]


def test_every_end_token_of_the_model_stops_a_response(small_model, tmp_path):
    shutil.copytree(small_model("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6], "pad_token_id": 5}')
    chat = Chat(tmp_path, recipe_for("x").data)
    assert chat.stop_ids == {2, 5, 6}
    assert chat.decode(np.array([13, 120, 6])) == "a"  # the head may have more rows than the tokenizer has ids
