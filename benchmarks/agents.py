"""What the endpoint adds to an agent's call, with 2,000 episodes of 20 calls at once. Run: python -m benchmarks.agents

The agents' processes, their launcher, the endpoint, the parser and the pool of engines are the real ones, with
SmolLM2's tokenizer and Qwen3's template. The four engines are stand-ins in Ray actors, which answer with a tool call of
about 60 tokens, after a quarter to seven quarters of a mean time. A call's added time is what its agent waited, less
what the endpoint waited for the engine. It takes 12 GB, and about 25 times that mean.
"""

import argparse
import asyncio
import importlib.util
import json
import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import ray
import transformers

from nemo_rl_mg.compat import ray_loopback, ray_reaper
from nemo_rl_mg.config import load_recipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.columns import Example
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.distributed.node_workers import NodeWorker
from nemo_rl_mg.distributed.workers import start_workers
from nemo_rl_mg.inference.pool import EnginePool
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.inference.worker import EngineWorker
from nemo_rl_mg.models import hub
from nemo_rl_mg.rollout.agents.episodes import Agents
from nemo_rl_mg.rollout.agents.launcher import Launcher
from nemo_rl_mg.rollout.endpoint.server import EndpointServer
from nemo_rl_mg.rollout.episodes import Episodes
from tests.support import stand_ins

CALLS, GROUP, ENGINES = 20, 8, 4
REPLY = (
    "<think>\nThe last page did not have it, so I will look at the next one, and then decide.\n</think>\n\n"
    '<tool_call>\n{"name": "read", "arguments": {"page": 7}}\n</tool_call><|im_end|>'
)
# The standard library's client, since 2,000 of OpenAI's would not fit on two cores.
AGENT = """
import http.client, json, os, time
from urllib.parse import urlsplit

TOOLS = [{"function": {"name": "read", "parameters": {"properties": {"page": {"type": "integer"}}}}}]

def run(messages, base_url, api_key, calls):
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
    connection.connect()
    waits = {}
    for number in range(calls):
        body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
        started = time.monotonic()
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        reply = connection.getresponse().read()
        waits[number] = time.monotonic() - started
        message = json.loads(reply)["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Nothing here. " * 40}
        messages += [message, result]
    return {"score": 1, **waits}
"""


class WaitingEngine:
    capacity = None

    def __init__(self, ids, mean_seconds):
        self.ids, self.mean_seconds, self.due = ids, mean_seconds, {}

    def add(self, requests):
        for request in requests:
            share_of_mean = 0.25 + 1.5 * (request.seed % 997) / 997
            self.due[request.id] = time.monotonic() + share_of_mean * self.mean_seconds

    def has_work(self):
        return bool(self.due)

    def step(self):
        time.sleep(0.02)
        now = time.monotonic()
        ended = [request_id for request_id, due in self.due.items() if due < now]
        for request_id in ended:
            del self.due[request_id]
        return [Completion(request_id, self.ids, np.zeros(len(self.ids), np.float32), True) for request_id in ended]


class TimedEngines:
    def __init__(self, pool):
        self.pool, self.seconds, self.waiting, self.most_waiting = pool, {}, 0, 0

    @contextmanager
    def reserve(self, tokens):
        with self.pool.reserve(tokens) as complete:
            yield partial(self.timed, complete)

    async def timed(self, complete, request):
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        started = time.monotonic()
        completion = await complete(request)
        self.seconds[request.id] = time.monotonic() - started
        self.waiting -= 1
        return completion


def save_chat(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.fetch(load_recipe("quickstart").model.name))
    trl = Path(importlib.util.find_spec("trl").origin).parent
    tokenizer.chat_template = (trl / "chat_templates/qwen3.jinja").read_text()
    tokenizer.save_pretrained(folder)


def start_engine(folder, ids, mean_seconds, index):
    def make(rank):
        worker = EngineWorker(WaitingEngine(ids, mean_seconds))
        worker.set_version(0)
        return worker

    return start_workers([stand_ins.spawn(f"engine-{index}", folder)], "engine", make)


def roll_out(folder, episodes, mean_seconds):
    save_chat(folder)
    (folder / "agent.py").write_text(AGENT)
    agent = {"name": f"{folder}/agent.py:run", "options": {"calls": CALLS}}
    cluster = {"devices_per_node": ENGINES}
    recipe = load_recipe({"model": {"name": "a/b"}, "agent": agent, "reward": None, "cluster": cluster})
    chat = Chat(folder, recipe.data)
    ids = np.array(chat.tokenizer.encode(REPLY), np.int32)
    messages = [{"role": "user", "content": "Find the page."}]
    prompts = [Prompt(n, Example({}, messages, None, None), messages, ids) for n in range(episodes // GROUP)]

    with ExitStack() as exits:
        endpoint = exits.enter_context(EndpointServer(recipe.endpoint))
        functions = [(recipe.agent.name, recipe.agent.options)]
        launcher = NodeWorker("agents", partial(Launcher, functions, [], folder / "agents.log"), {}, "DEFAULT")
        pool = exits.enter_context(EnginePool(recipe, partial(start_engine, folder, ids, mean_seconds)))
        pool.wait_until_started()
        pool.resume()
        engines = TimedEngines(pool)
        agents = Agents(endpoint, [partial(launcher.call, Launcher.run)], episodes)
        runner = Episodes(recipe, chat, None, engines, 32_000, agents)

        async def all_groups():
            return await asyncio.gather(*(runner.roll_out_group(prompt) for prompt in prompts))

        before = cpu_seconds()
        groups = pool.run(all_groups(), pool.find_dead)
        driver, machine = 1000 * (cpu_seconds() - before) / (episodes * CALLS)
        print(f"CPU time for a call: {driver:.1f} ms in the driver, and {machine:.1f} ms in all processes.")
        return [sample for group in groups for sample in group], engines


def cpu_seconds():
    """This process's, which has the endpoint and the pool, and the whole machine's."""
    machine = psutil.cpu_times()
    return np.array([time.process_time(), machine.user + machine.system + machine.softirq])


def json_milliseconds(messages):
    """To read a request of these, for comparison."""
    text = json.dumps(messages)
    started = time.perf_counter()
    for _ in range(100):
        json.loads(text)
    return (time.perf_counter() - started) * 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=8, help="the mean time that an engine takes for a call")
    arguments = parser.parse_args()
    with ray_reaper.scratch_folder() as scratch:
        ray_loopback.start(scratch, num_cpus=0, logging_level="error")
        samples, engines = roll_out(scratch, arguments.episodes, arguments.seconds)
        ray.shutdown()
    whole = [sample for sample in samples if not sample.failure and len(sample.branches[0].completions) == CALLS]
    print(f"{len(whole):,} of {len(samples):,} episodes are whole. {engines.most_waiting:,} calls waited at once.")
    print(
        "| Call | Tokens before it | Added ms: median | 99th percentile | ms to parse its JSON |\n|---|---|---|---|---|"
    )
    branch = whole[0].branches[0]
    for name, calls in (("All", range(CALLS)), ("2nd", [1]), ("10th", [9]), ("20th", [19])):
        added = [
            1000 * (sample.metrics[f"agent/{call}"] - engines.seconds[sample.completions[call].id])
            for sample in whole
            for call in calls
        ]
        middle = statistics.median_low(calls)
        figures = (
            statistics.median(added),
            np.percentile(added, 99),
            json_milliseconds(branch.messages[: 2 * middle + 1]),
        )
        print(f"| {name} | {branch.starts[middle]:,} | " + " | ".join(f"{value:.2f}" for value in figures) + " |")
