"""The pages of docs/ that tools/write-docs generates."""

from pathlib import Path

from nemo_rl_mg.config.keys import reference_page
from tests.support.layouts import BFLOAT16_GRADIENTS, BFLOAT16_LOGPROBS, LAYOUTS, QUICK, TABLE
from tests.support.models import MODELS

DOCS = Path(__file__).parents[2] / "docs"
INTRODUCTION = f"""\
# Tested layouts

`tools/write-docs` generates this page from the tests' own table.

Each cell is a test on a CPU, with a small model whose every tensor is random. Its log-probs, and the gradient of each
tensor, match plain `transformers` in float32 to a relative 1e-4. Its weights come back from Megatron bit for bit.
`tools/test` runs the cells marked CI, and `tools/test --all` the rest too. A dash does not apply.

In bfloat16, each family is held to the same float32 model in one parallel layout: {BFLOAT16_LOGPROBS} in the
mean error of the log-probs, and a relative {BFLOAT16_GRADIENTS} in each gradient. There every token takes every
expert, since rounding would flip close choices. The random Qwen3-Next and Nemotron-H MoE have smaller output
projections there, since otherwise `transformers` in bfloat16 misses that tolerance too. The weights come back bit
for bit.
"""


def layouts_page():
    def cell(family, layout):
        return "CI" if layout in QUICK[family] else "all" if (family, layout) in TABLE else "–"

    rows = [
        ["Layout", *MODELS],
        ["---"] * (len(MODELS) + 1),
        *([name, *(cell(family, name) for family in MODELS)] for name in LAYOUTS),
    ]
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


PAGES = {"recipe-keys.md": reference_page, "tested-layouts.md": layouts_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
