"""Agents in their own processes: what they get and give, and what becomes of one that misbehaves."""

import asyncio
import json
import sys

import psutil
import pytest

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.trainer.summaries import sample_metrics
from tests.support.chats import published_chat
from tests.support.runs import wait_until
from tests.support.scripted import scene

AGENTS = """
import asyncio, json, os, signal, subprocess, sys, time, urllib.request

def ask(base_url, api_key, messages):
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

def unruly(row, messages, base_url, api_key):
    mood = row["prompt"]
    if mood != "silent":
        ask(base_url, api_key, messages)
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
    with open(f"{__file__}.{mood}", "w") as file:
        file.write(f"{os.getpid()} {int(daemon)}")
    print("I am", mood)
    actions = {
        "raise": lambda: 1 / 0,
        "hang": lambda: 9 ** 9 ** 9 ** 9,
        "exit": sys.exit,
        "quit": lambda: os._exit(0),
        "group": lambda: os.killpg(0, signal.SIGKILL),
        "nan": lambda: float("nan"),
    }
    return actions.get(mood, lambda: 1)()

async def counting(folder, **given):
    assert sorted(given) == ["api_key", "base_url", "messages", "model", "row"]
    mark = os.path.join(folder, str(os.getpid()))
    open(mark, "w").close()
    ask(given["base_url"], given["api_key"], given["messages"])
    at_once = len(os.listdir(folder))
    os.remove(mark)
    server = int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
    return {"score": 0.5, "at_once": at_once, "server": server}

def from_variables(messages):
    ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], messages)

def needy(prompt):
    pass

if __name__ == "__main__":
    episode = json.load(open(os.environ["NEMO_RL_MG_EPISODE_FILE"]))
    assert os.environ["ANTHROPIC_BASE_URL"] + "/v1" == os.environ["OPENAI_BASE_URL"] == episode["base_url"]
    ask(episode["base_url"], os.environ["ANTHROPIC_API_KEY"], episode["messages"])
    print(7)
    if episode["row"]["prompt"] == "fail":
        sys.exit("No tea.")
    if episode["row"]["prompt"] != "none":
        open(os.environ["NEMO_RL_MG_REWARD_FILE"], "w").write(episode["row"]["prompt"])
"""
ONE_EACH = "generation.samples_per_prompt=1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    published_chat(tmp_path, "qwen3")
    (tmp_path / "mine.py").write_text(AGENTS)
    return tmp_path


def are_gone(pids):
    return not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_one_that_misbehaves_loses_only_its_own_episode_and_leaves_no_process(folder):
    failures = {
        "raise": "ZeroDivisionError",
        "hang": "agent.timeout_seconds",
        "exit": "SystemExit",
        "quit": "exited without returning",
        "group": "signal 9",
        "nan": "not a finite number",
        "silent": "got no reply from the policy",
    }

    async def slowly(context):
        await asyncio.sleep(4 if "patient" in context else 0)  # for longer than the time limit
        return "Hi."

    overrides = ("agent.name=mine.py:unruly", "reward=null", "agent.timeout_seconds=3", ONE_EACH)
    with scene(folder, [*failures, "patient"], lambda context, _: slowly(context), *overrides) as made:
        *failed, patient = made.roll_out()
        pids = [pid for file in folder.glob("mine.py.*") for pid in file.read_text().split()]
        wait_until(lambda: are_gone(pids), 10)
    assert len(pids) == 16
    for sample, reason in zip(failed, failures.values(), strict=True):
        assert sample.reward is None
        assert reason in sample.failure
    assert (patient.reward, patient.failure) == (1, None)
    assert "--- group 7, episode 0\nI am patient" in (folder / "agents-0.log").read_text()


def test_episodes_are_spread_over_the_nodes_under_the_cap_and_rewards_add_up(folder):
    (folder / "marks").mkdir()
    overrides = ("agent.name=mine.py:counting", f"agent.options.folder={folder}/marks", "cluster.agents_per_node=2")
    with scene(folder, ["a", "b"], lambda *_: asyncio.sleep(0.2, "It is 42."), *overrides, nodes=2) as made:
        samples = made.roll_out()
    assert [sample.reward for sample in samples] == [1.5] * 16
    assert 2 < max(sample.metrics["agent/at_once"] for sample in samples) <= 4
    assert len({sample.metrics["agent/server"] for sample in samples}) == 2


def test_a_command_gets_its_row_in_one_file_and_gives_its_reward_in_another(folder):
    rows = ["0.25", json.dumps({"score": 2, "steps": 3}), "none", "fail", "tea"]
    agent = {"command": ["python", "mine.py"]}
    with scene(folder, rows, lambda *_: "Hi.", "reward=null", ONE_EACH, agent=agent) as made:
        samples = made.roll_out()
    assert [sample.reward for sample in samples] == [0.25, 2, None, None, None]
    assert samples[1].metrics == {"agent": 2, "agent/steps": 3}
    assert [sample.failure for sample in samples[2:]] == [
        None,
        "The agent failed. It exited with status 1. 7\nNo tea.",
        "The agent failed. Its reward file is not JSON: 'tea'",
    ]


def test_each_source_has_its_own_kind_of_episode_reward_limit_and_metrics(folder):
    (folder / "length.py").write_text("def length(solution_str):\n    return len(solution_str)\n")
    sources = {
        "short": {"max_new_tokens": 3, "reward": "length.py:length"},
        "agent": {"agent": {"name": "mine.py:from_variables"}, "reward": [{"function": "math", "weight": 5}]},
    }
    rows = [{"prompt": "Q", "answer": 42, "data_source": source} for source in ("short", "agent", "other")]
    with scene(folder, rows, lambda *_: "It is 42.", ONE_EACH, data={"sources": sources}) as made:
        samples = made.roll_out()
        fork_server = max(psutil.Process().children(), key=psutil.Process.create_time)  # process ids wrap around
        fork_server.kill()  # it then starts again
        wait_until(lambda: fork_server.status() == "zombie")
        assert [sample.reward for sample in made.roll_out()] == [3, 5, 1]
    assert [bool(sample.branches[0].messages) for sample in samples] == [False, True, False]
    metrics = sample_metrics(samples, samples)
    assert [metrics[f"{source}reward"] for source in ("short/", "agent/", "other/", "")] == [3, 5, 1, 3]
    assert (metrics["short/truncated_share"], metrics["agent/truncated_share"]) == (1, 0)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"name": "mine.py:unrully"}, "Did you mean unruly"),
        ({"name": "mine.py:needy"}, "missing a required argument: 'prompt'. It may name row, messages"),
        ({"name": "mine.py:unruly", "options": {"x": 1}}, "unexpected keyword argument 'x'"),
        ({"command": [f"{sys.executable}-absent"]}, "has no program"),
    ],
)
def test_an_agent_that_cannot_run_is_refused_at_the_start(folder, agent, message):
    with pytest.raises(InputError, match=message), scene(folder, ["Q"], None, agent=agent):
        pass
