"""Drafts by lookup, for SmolLM2-135M on the CPU. Run: python -m benchmarks.speculation GSM8K.jsonl [KEY=VALUE ...]

Each of four questions has 8 samples of up to 256 tokens, and has not been seen before. At a temperature of 2 the text
is noise, and drafts fail. The engine is driven in this process, with and without drafts in turn for each question.
"""

import json
import sys
import time
from pathlib import Path

from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.models import hub
from nemo_rl_mg.processes import reuse_freed_memory
from nemo_rl_mg.resolve.recipe import resolve
from tests.support import engines

QUESTIONS, SAMPLES = 4, 8
CASES = {"Temperature 0.6": (0.6, 256), "Temperature 2, 64 tokens": (2.0, 64)}

if __name__ == "__main__":
    reuse_freed_memory()
    folder = hub.fetch(load_recipe("quickstart").model.name)
    settings = [f"model.name={folder}", "data.system_prompt=null", "data.max_prompt_tokens=512"]
    settings += ["generation.max_new_tokens=256", *sys.argv[2:]]
    recipes = [
        resolve(load_recipe("quickstart", [*settings, f"generation.speculation={s}"])) for s in ("null", "lookup")
    ]
    chat = Chat(folder, recipes[0].data)
    plain, drafting = workers = [engines.worker_for(recipe) for recipe in recipes]
    for worker in workers:
        worker.engine._stops.ids = chat.stop_ids
    questions = [json.loads(line)["question"] for line in Path(sys.argv[1]).read_text().splitlines()[:QUESTIONS]]

    print("| Case | Tokens for each decoding step | Tokens a second, over those without drafts |\n|---|---|---|")
    for name, (temperature, length) in CASES.items():
        seconds, completions = {plain: 0.0, drafting: 0.0}, {plain: [], drafting: []}
        for question in questions:
            prompt = chat.encode(chat.format_prompt(question)).tolist()
            for worker in workers:
                started = time.perf_counter()
                completions[worker] += engines.generate(worker, [prompt] * SAMPLES, length, temperature=temperature)
                seconds[worker] += time.perf_counter() - started
        tokens = {worker: sum(len(one.ids) for one in completions[worker]) for worker in workers}
        steps = sum(one.decode_steps for one in completions[drafting])
        speed = (tokens[drafting] / seconds[drafting]) / (tokens[plain] / seconds[plain])
        print(f"| {name} | {tokens[drafting] / steps:.2f} | {speed:.2f} |", flush=True)
