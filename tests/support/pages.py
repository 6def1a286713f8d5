"""The pages of docs/ that tools/write-docs generates."""

import json
from pathlib import Path

from nemo_rl_mg.commands.check_model.check import KEYS
from nemo_rl_mg.config.keys import reference_page
from nemo_rl_mg.models import untested
from nemo_rl_mg.models.families import tested_families
from tests.support.layouts import BFLOAT16_GRADIENTS, BFLOAT16_LOGPROBS, LAYOUTS, MACHINES, applies, is_quick
from tests.support.models import MODELS
from tests.support.sweep import stored_rows

DOCS = Path(__file__).parents[2] / "docs"
INTRODUCTION = f"""\
# Tested layouts

`tools/write-docs` generates this page from the tests' own table.

Each cell is a test with a small model whose every tensor is random. In float32, its log-probs and the gradient of
each tensor match plain `transformers` to a relative 1e-4. Its weights come back from Megatron bit for bit.
`tools/test` runs the cells marked CI, and `tools/test --all` the rest too. A dash does not apply, or would run no
other lines.

In bfloat16, it is held to the same float32 model: {BFLOAT16_LOGPROBS} in the mean error of the log-probs, and a
relative {BFLOAT16_GRADIENTS} in each gradient. There every token takes every expert, since rounding would flip close
choices, and under sparse attention every key. The random Qwen3-Next, Qwen3.5 and Nemotron MoEs have smaller output
projections there, since otherwise `transformers` in bfloat16 misses that tolerance too. The Qwens also have a norm
epsilon of 1e-4: at 1e-6, rounding alone puts the gradients of `transformers` up to 0.1 off.
Nemotron-3 has another seed there: with the usual one, noise of bfloat16's size moves the float32 gradients of
`transformers` by up to 0.14, and ours are 0.21 off.

No cell has run on a real GPU. [The simulated one](gpus.md#the-simulated-gpu) has stand-ins for the kernels.
"""


def families_page():
    rows = [["Architecture", "`model_type`", "Tested family", "Verdict"], ["---"] * 4]
    for row in stored_rows():
        model_type = row["model_type"]
        verdict = f"{row['verdict']}: {row['reason']}" if row["reason"] else row["verdict"]
        is_tested = model_type in tested_families()
        rows.append([row["architecture"], f"`{model_type}`", "yes" if is_tested else "no", verdict])

    allows = [["`model_type`", "Key", "Values"], ["---"] * 3]
    for model_type, by_key in untested.ALLOWS.items():
        for key, values in by_key.items():
            allows.append([f"`{model_type}`", f"`{key}`", ", ".join(map(json.dumps, values)) or "null"])
    template = Path(__file__).with_name("families_page.md").read_text()
    return template.format(table=markdown(rows), allows=markdown(allows), keys=", ".join(f"`{key}`" for key in KEYS))


def layouts_page():
    return INTRODUCTION + "".join(f"\n## {machine[0].upper()}{machine[1:]}\n\n{table(machine)}" for machine in MACHINES)


def table(machine):
    def cell(family, layout):
        return "CI" if is_quick(machine, family, layout) else "all" if applies(machine, family, layout) else "–"

    rows = [[name, *(cell(family, name) for family in MODELS)] for name in LAYOUTS]
    rows = [["Layout", *MODELS], ["---"] * (len(MODELS) + 1), *(row for row in rows if set(row[1:]) != {"–"})]
    return markdown(rows)


def markdown(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


PAGES = {"families.md": families_page, "recipe-keys.md": reference_page, "tested-layouts.md": layouts_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
