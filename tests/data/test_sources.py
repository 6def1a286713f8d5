"""Data sources with settings of their own, and the order in which rows are drawn."""

import json
from collections import Counter
from fractions import Fraction

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.config import dump_recipe, load_recipe
from nemo_rl_mg.data.dataset import Dataset
from nemo_rl_mg.data.stream import Share, Stream
from nemo_rl_mg.errors import InputError


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mixed = [{"prompt": f"{name}{n}", "answer": 1, "data_source": name} for n in range(3) for name in "ab"]
    (tmp_path / "mixed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in mixed))
    (tmp_path / "own.csv").write_text("question\n" + "".join(f"c{n}\n" for n in range(20)))

    def make(sources, *overrides):
        data = {"train": "mixed.jsonl", "sources": sources}
        return Dataset(load_recipe({"model": {"name": "a/b"}, "data": data}, overrides), "train")

    return make


def drawn(dataset, positions):
    return [dataset[dataset.stream.row_at(position)].prompt for position in positions]


OWN = {"train": "own.csv", "reward": "judge.py:score"}


def test_weights_hold_in_every_step_and_each_source_has_its_own_epochs(dataset):
    sources = {"a": {"weight": 2}, "c": OWN | {"weight": 5}}  # and b has 1
    prompts = drawn(dataset(sources), range(48))
    for start in range(0, 48, 8):
        assert Counter(prompt[0] for prompt in prompts[start : start + 8]) == {"a": 2, "b": 1, "c": 5}
    of_c = [prompt for prompt in prompts if prompt[0] == "c"]
    assert len(set(of_c[:20])) == 20
    assert of_c[:10] != of_c[20:]
    assert drawn(dataset(sources), range(30, 48)) == prompts[30:]  # as a resumed run asks


def test_data_can_keep_its_given_order(dataset):
    assert drawn(dataset({}, "data.shuffle=false"), range(4, 8)) == ["a2", "b2", "a0", "b0"]
    assert drawn(dataset({"b": {"weight": 0}}, "data.shuffle=false"), range(4)) == ["a0", "a1", "a2", "a0"]


def test_without_weights_each_row_counts_the_same(dataset):
    assert len(set(drawn(dataset({"c": OWN}), range(26)))) == 26


@given(st.lists(st.sampled_from([0.1, 0.3, 1, 2, 7]), min_size=1, max_size=5))
def test_any_position_is_that_of_the_draws_in_the_order_in_which_they_are_due(weights):
    stream = Stream([Share(range(100 * n, 100 * n + 100), weight) for n, weight in enumerate(weights)], seed=None)
    due = [((k + Fraction(1, 2)) / Fraction(w), 100 * n + k) for n, w in enumerate(weights) for k in range(40)]
    assert [stream.row_at(position) for position in range(40)] == [row for _, row in sorted(due)[:40]]


@pytest.mark.parametrize(
    ("sources", "overrides", "message"),
    [
        ({"aa": {"weight": 2}}, [], r"no row of data.train has the source aa. Did you mean a\?"),
        ({"a": {"wieght": 2}}, [], r"data.sources.a.wieght is not a key. Did you mean weight\?"),
        ({"a": {"weight": -1}}, [], "data.sources.a.weight must be a number >= 0 or null, not -1"),
        ({"a": {"agent": {"nmae": "x"}}}, [], r"nmae is not a key of data.sources.a.agent. Did you mean name\?"),
        ({"a": {"agent": {"max_calls": 0}}}, [], "data.sources.a.agent.max_calls must be a whole number >= 1"),
        ({"a": {"max_new_tokens": 513}}, [], "at most generation.max_new_tokens, 512"),
        ({"a": {"weight": 0}, "b": {"weight": 0}}, [], "every weight is 0"),
        ({"c": {"train": "own.csv"}}, [], "own.csv, line 2: no column is known as the answer"),
        ({"a": {"reward": "math"}}, ["reward=null"], "line 2: its data source, b, has no reward"),
        ({}, ["agent.name=a.py:b", "environment.name=a.py:B"], "can't both be set"),
        ({}, ["agent.name=a.py:b", "agent.command=[a]"], "a name or a command, not both"),
    ],
)
def test_a_mistake_is_named(dataset, sources, overrides, message):
    with pytest.raises(InputError, match=message):
        dataset(sources, *overrides).stream.row_at(0)


def test_a_sources_files_are_found_beside_the_recipe(tmp_path):
    for name in ("rows.csv", "judge.py", "agent.py", "run"):
        (tmp_path / name).touch()
    source = {"train": "rows.csv", "reward": ["judge.py:score"], "agent": {"command": ["python", "agent.py", "run"]}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({"model": {"name": "a/b"}, "data": {"sources": {"x/y.z": source}}}))
    recipe = load_recipe(tmp_path / "r.yaml")
    task = recipe.task_of("x/y.z")
    assert recipe.data.files("train") == [("x/y.z", [str(tmp_path / "rows.csv")])]
    assert task.rewards[0].function == f"{tmp_path}/judge.py:score"
    assert task.agent.command == ["python", str(tmp_path / "agent.py"), "run"]
    assert load_recipe(yaml.safe_load(dump_recipe(recipe))) == recipe
