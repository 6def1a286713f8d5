import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.models import hub
from nemo_rl_mg.models.layout import SIZES
from nemo_rl_mg.models.resolve import resolve
from nemo_rl_mg.rehearsal.shrinking import small_config, small_recipe
from tests.support import runs
from tests.support.models import MODELS
from tests.support.shapes import PUBLISHED, SHARED, write_shape

QUICK = "grpo-small-hybrid-cpu"
UNTESTED = {"model_type": "novel", "num_hidden_layers": 2}
# A row in the layout of each hub data set.
ROWS = {
    "nvidia": lambda text, answer: {"problem": text, "generated_solution": "So.", "expected_answer": answer},
    "openai": lambda text, answer: {"question": text, "answer": f"So.\n#### {answer}"},
    "BytedTsinghua-SIA": lambda text, answer: {
        "data_source": "math_dapo",
        "prompt": [{"role": "user", "content": text}],
        "reward_model": {"style": "rule", "ground_truth": answer},
    },
}


def stand_ins(name, folder):
    """Overrides that swap in the shape, SmolLM2's tokenizer and local files, for what needs a download."""
    recipe, overrides = load_recipe(name), []
    if recipe.model.name in SHARED | PUBLISHED:
        model = write_shape(folder / "model", recipe.model.name)
        for file in hub.side_files(load_recipe("quickstart").model.name):
            if "token" in file.name:
                shutil.copyfile(file, model / file.name)
        overrides.append(f"model.name={model}")
    for split in ("train", "validation"):
        if row := ROWS.get(str(getattr(recipe.data, split)).partition("/")[0]):
            rows = [row(f"What is {number} + 1?", str(number + 1)) for number in range(12)]
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
            overrides.append(f"data.{split}={folder / split}.parquet")
    return overrides


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != QUICK)) for name in bundled_recipes()]
)
def test_a_bundled_recipe_rehearses(tmp_path, name):
    output = runs.command("rehearse", name, *stand_ins(name, tmp_path), cwd=tmp_path).stdout
    print(output)
    assert "pass  log-probs" in output and "The first prompt" in output and "A CPU can't check" in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("mistake", "check", "cause"),
    [
        ("data.prompt_column=problem", "data", "there is no data.prompt_column problem"),
        ("reward=broken.py:reward", "reward", "ZeroDivisionError"),
        ("parallel.tensor=3 cluster.devices_per_node=3", "layout", "does not divide num_attention_heads, 4"),
        ("cluster.device=cuda model.name=.", "data", "A CPU runs only"),
        ("cluster.device=cuda cluster.device_memory_gib=1", "memory", "does not fit"),
    ],
)
def test_a_planted_mistake_is_caught_before_any_worker_starts(tmp_path, mistake, check, cause):
    (tmp_path / "broken.py").write_text("def reward(solution_str):\n    return 1 / 0\n")
    (tmp_path / "config.json").write_text(json.dumps(hub.read_config(load_recipe(QUICK).model.name) | UNTESTED))
    result = runs.command("rehearse", QUICK, *mistake.split(), status=2, cwd=tmp_path)
    assert f"FAIL  {check}" in result.stdout and "Starting Ray" not in result.stdout
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", [name for name in bundled_recipes() if load_recipe(name).cluster.device == "cuda"])
def test_a_shrunken_recipe_keeps_each_kind_of_parallelism(tmp_path, name):
    model = write_shape(tmp_path / "model", load_recipe(name).model.name)
    recipe = load_recipe(name, [f"model.name={model}"])
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy/config.json").write_text(json.dumps(small_config(hub.read_config(str(model)))))
    small = resolve(small_recipe(recipe, tmp_path)[0])
    kinds = [[one.data_parallel > 1, *(getattr(one.parallel, size) > 1 for size in SIZES)] for one in (recipe, small)]
    assert kinds[0] == kinds[1] and small.devices <= 8


@pytest.mark.parametrize("family", MODELS)
def test_a_shrunken_model_of_each_family_runs(small_model, tmp_path, family):
    from nemo_rl_mg.models.random_weights import write_random_model
    from tests.support import oracle
    from tests.support.workers import on_ranks, recipe_for

    write_random_model(tmp_path, small_config(hub.read_config(str(small_model(family)))), [])
    batch = oracle.random_batch()
    found = on_ranks(recipe_for(tmp_path, "tensor=2"), lambda rank: rank.logprobs(batch))
    assert found == pytest.approx(oracle.scores(oracle.load(tmp_path), batch).logprobs.detach(), abs=1e-4)
