"""From the lines that the tests ran, those of the GPU's own that they did not. tools/gpu-coverage calls it."""

import ast
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "nemo_rl_mg"
# A statement concerns a GPU if one of these is in it, in a condition above it, or in its function's or file's name.
GPU_WORDS = re.compile(
    r"cuda|gpu|is_cpu|\"cpu\"|nccl|accelerator|transformer_engine|has_engine|triton|flash|fp8|sampling_mask"
    r"|allocator|vllm_process|portable/experts|fusions",
    re.IGNORECASE,
)


def statements(node, context):
    """Each simple statement, with the text that decides whether it runs."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from statements(child, f"{context} {child.name}")
        elif isinstance(child, ast.If):
            yield from statements(child, f"{context} {ast.unparse(child.test)}")
        elif isinstance(child, ast.ExceptHandler) or (isinstance(child, ast.stmt) and hasattr(child, "body")):
            yield from statements(child, context)
        elif isinstance(child, ast.stmt) and not isinstance(getattr(child, "value", None), ast.Constant):
            yield child, f"{context} {ast.unparse(child)}"


def report(recorded):
    total, missed = 0, []
    for file in sorted(PACKAGE.rglob("*.py")):
        name, source = str(file.relative_to(PACKAGE)), file.read_text()
        if name.startswith(("compat/simulated_gpu/", "commands/convert/")):
            continue
        for statement, context in statements(ast.parse(source), name):
            if GPU_WORDS.search(context):
                total += 1
                if not any(f"{name}:{line}" in recorded for line in range(statement.lineno, statement.end_lineno + 1)):
                    missed.append(f"{name}:{statement.lineno}: {source.splitlines()[statement.lineno - 1].strip()}")
    return "\n".join([*missed, f"{len(missed)} of {total} statements that concern a GPU have not run."])


if __name__ == "__main__":
    print(report(set(Path(sys.argv[1]).read_text().split())))
