import re

import pytest

from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.config.keys import keys
from nemo_rl_mg.models import families
from tests.support.pages import DOCS, PAGES
from tests.support.sweep import stored_rows

FILES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (DOCS / name).read_text() == PAGES[name](), "Run tools/write-docs."


@pytest.mark.parametrize("model_type", families.tested_families())
def test_the_table_of_families_has_each_tested_one_and_it_agrees(model_type):
    verdicts = {row["verdict"] for row in stored_rows() if row["model_type"] == model_type}
    assert verdicts == {"agrees"}, f"Run tools/sweep-families {model_type}."


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_every_link_and_recipe_key_on_a_page_exists(file):
    text, sections = file.read_text(), "|".join({key.partition(".")[0] for key in keys() if "." in key})
    assert all((file.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[#)]", text))
    named = set(re.findall(rf"[` ]((?:{sections})\.[a-z_0-9]+)[`=:]", text))
    assert {name for name in named if not name.endswith((".jsonl", ".py", ".csv"))} <= keys().keys()


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_loads(name):
    assert load_recipe(name).data.train


def test_no_held_out_sum_of_the_quick_start_is_trained_on():
    data = load_recipe("quickstart").data
    sums = [
        {frozenset(pair) for pair in re.findall(r"(\d+) \+ (\d+)", (DOCS / file).read_text())}
        for file in (data.train, data.validation)
    ]
    assert sums[0] and sums[1] and not sums[0] & sums[1]
