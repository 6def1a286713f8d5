"""The bundled recipes, without the hub's large models and data sets."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from nemo_rl_mg.config import bundled_recipes, load_recipe
from nemo_rl_mg.models import hub
from tests.support.shapes import PUBLISHED, SHARED, write_shape

GPU_RECIPES = [name for name in bundled_recipes() if load_recipe(name).cluster.device == "cuda"]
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
