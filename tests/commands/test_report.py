import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl_mg.commands.report.charts import HEIGHT, WIDTH, Line, draw
from nemo_rl_mg.commands.report.page import render
from nemo_rl_mg.errors import InputError
from tests.support import runs

HOSTILE = '</pre><script>alert(1)</script><img src="x">&amp; {{ 1 + 1 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def write_run(folder, lr=1e-6, text="4"):
    (folder / "rollouts").mkdir(parents=True)
    (folder / "recipe.yaml").write_text(json.dumps({"model": {"name": text}, "optimizer": {"lr": lr, "eps": 1}}))
    rows = [{"step": 0, "validation/reward": 0.0}, {"step": 1, "train/reward": None, "train/expert_load_max": 1.5}]
    rows.append({"step": 2, "train/reward": 0.5, "timing/train/generation": 3.0})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "tr')
    sample = {"group": 0, "prompt": text, "response": text + "\ud800", "reward": None, "finished": True}
    (folder / "rollouts/step_000002.jsonl").write_text(json.dumps(sample) + "\n")
    return folder


def test_text_stays_text_and_the_page_needs_no_other_file(tmp_path):
    page = Page(render([write_run(tmp_path / "<b>run", text=HOSTILE)]))
    assert page.text.count(HOSTILE) == 3 and "<b>run" in page.text
    assert not page.tags & {"script", "img", "link", "b"} and not page.attributes & {"src", "href"}


def test_an_episode_is_shown_as_a_conversation_whose_text_stays_text(tmp_path):
    call = {"function": {"name": HOSTILE, "arguments": HOSTILE}}
    reply = {"role": "assistant", "content": "", "reasoning_content": HOSTILE, "tool_calls": [call]}
    branches = [[{"role": HOSTILE, "content": HOSTILE}, reply], [{"role": "user", "content": "A summary."}]]
    lines = [
        {"group": 0, "branch": n, "reward": 1, "finished": True, "messages": one} for n, one in enumerate(branches)
    ]
    (write_run(tmp_path) / "rollouts/step_000002.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))
    page = Page(render([tmp_path]))
    assert page.text.count(HOSTILE) == 5
    assert all(words in page.text for words in ("Reward 1, 2 branches", "Branch 2", "A summary."))
    assert not page.tags & {"script", "img"}


SAMPLES = {
    "rollouts/step_000001.jsonl": [
        {"response": "@a", "place": "/x/t.csv, line 2", "answer": 5, "extracted": "5", "scores": {"math": 1.0}},
        {"response": "@b", "place": "/x/t.csv, line 21", "answer": "5", "reward": 0.1 + 0.2, "scores": {"math": 0.0}},
    ],
    "validation/step_000002.jsonl": [
        {"response": "@c", "source": "gsm8k", "answer": ["a=b"], "extracted": "12", "reward": 1, "finished": False},
        dict.fromkeys(("place", "source", "answer", "extracted", "failure"), HOSTILE) | {"scores": {HOSTILE: 1}},
    ],
}


@pytest.fixture
def run(tmp_path):
    (write_run(tmp_path) / "validation").mkdir()
    for name, lines in SAMPLES.items():
        (tmp_path / name).write_text("".join(json.dumps({"group": 0} | line) + "\n" for line in lines))
    return tmp_path


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        (["place=t.csv, line 2"], "a"),
        (["source = gsm8k"], "c"),
        (["answer=5"], "ab"),
        (["answer~a=b"], "c"),
        (["answer=5", "extracted=null"], "b"),
        (["extracted>6"], "c"),
        (["scores.math<1"], "b"),
        (["scores.math!=1"], "bc"),
        (["reward=0.3"], "b"),
        (["finished=false", "split=validation", "step>=2"], "c"),
        (["response!~b", "step=1"], "a"),
    ],
)
def test_samples_are_filtered_by_their_fields(run, where, wanted):
    assert sorted(re.findall(r"@(\w)", Page(render([run], where)).text)) == list(wanted)


def test_a_filter_counts_its_matches_and_their_text_stays_text(run):
    page = Page(render([run], [f"source={HOSTILE}"]))
    assert page.text.count(HOSTILE) == 7 and "1 of 5 saved samples" in page.text
    assert not page.tags & {"script", "img"}


@pytest.mark.parametrize(
    ("where", "message"),
    [("reward", "write a field"), ("sorce=a", "mean source"), ("reward=1,5", "not a number"), ("scores.mth=1", "math")],
)
def test_a_mistaken_filter_is_refused(run, where, message):
    with pytest.raises(InputError, match=message):
        render([run], [where])


def test_a_comparison_lists_the_keys_that_differ(tmp_path):
    first, second = write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run", lr=2e-6)
    assert runs.command("report", first, second).stdout.strip() == str(first / "report.html")
    text = Page((first / "report.html").read_text()).text
    assert all(part in text for part in ("a/run", "b/run", "optimizer.lr", "Expert load", "generation 3.0 s"))
    assert "optimizer.eps" not in text


@pytest.mark.parametrize("damaged", ["metrics.jsonl", "recipe.yaml", "rollouts/step_000002.jsonl"])
def test_a_damaged_file_is_named(tmp_path, damaged):
    (write_run(tmp_path) / damaged).write_text("{[\n")
    assert damaged in runs.command("report", tmp_path, status=2).stderr


@given(st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=1), st.sampled_from([1, 500]))
def test_every_point_is_drawn_inside_its_chart(values, repeats):
    svg = draw([Line("", "red", list(enumerate(values * repeats)))])
    points = [tuple(map(float, point.split(","))) for point in re.search(r'points="(.*?)"', svg)[1].split()]
    assert 0 < len(points) <= 400 and all(0 < x < WIDTH and 0 < y < HEIGHT for x, y in points)
