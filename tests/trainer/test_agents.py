"""Whole runs of agents that were written for the official clients."""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from nemo_rl_mg.batch import Batch
from nemo_rl_mg.commands.report.page import render
from tests.distributed.test_nodes import ON_TWO_NODES
from tests.support import chats, offline, oracle, runs

AGENTS = Path(__file__).parents[1] / "support/agents"
# With these, Adam's first step is the gradient times LR / (EPS + its size), which can be undone.
LR, EPS = 1e5, 1e4


def agent_recipe(folder, model, name, options, **sections):
    agent = {"name": f"{AGENTS}/{name}.py:run", "options": options}
    data = {"validation": None, "max_prompt_tokens": 160}
    generation = {"samples_per_prompt": 3} | sections.pop("generation", {})
    return runs.write_recipe(folder, model, agent=agent, reward=None, data=data, generation=generation, **sections)


def grpo_loss(model, episodes):
    """Each call alone, with its episode's advantage. The mean is over all sampled tokens."""
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode["prompt"]].append(episode["reward"])
    calls, advantages = [], []
    for episode in episodes:
        rewards = groups[episode["prompt"]]
        advantage = (episode["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
        calls += episode["calls"]
        advantages += [advantage] * len(episode["calls"])
    batch = Batch.from_sequences(*zip(*calls, strict=True)).with_sequence_fields(advantages=torch.tensor(advantages))
    return oracle.plain_loss(oracle.scores(model, batch), batch).mean()


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("nemotron_h", "transformers"),
        pytest.param("qwen3", "transformers", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "vllm", marks=pytest.mark.slow),  # which replays routes
    ],
)
def test_the_gradient_is_that_of_the_calls_which_the_agent_logged(small_model, tmp_path, family, backend):
    (tmp_path / "logs").mkdir()
    recipe = agent_recipe(
        tmp_path,
        small_model(family),
        "rewriting",
        {"logs": str(tmp_path / "logs")},
        generation={"backend": backend},
        optimizer={"lr": LR, "eps": EPS, "max_grad_norm": None},
        train={"steps": 1, "prompts_per_step": 2},
    )
    (metrics,) = runs.train(recipe)
    assert metrics["train/token_mult_prob_error"] < 1.001
    assert (metrics["train/calls"], metrics["train/branches"], metrics["train/samples"]) == (7, 5, 6)

    model = oracle.load(small_model(family))
    episodes = [json.loads(file.read_text()) for file in (tmp_path / "logs").iterdir()]
    expected = oracle.gradients(model, grpo_loss(model, episodes))
    before, after = oracle.plain_weights(small_model(family)), oracle.plain_weights(tmp_path / "run/hf")
    steps = {name: before[name].double() - after[name].double() for name in before}
    gradients = {name: (EPS * step / (LR - step.abs())).float() for name, step in steps.items()}
    oracle.assert_same_tensors(gradients, expected, 1e-4)

    rows = runs.rollouts(tmp_path / "run", 1)
    assert [row["branch"] for row in rows] == [0, 1, 2, 3, 4] * 6
    page = render([tmp_path / "run"])
    assert "5 branches" in page
    assert "Else?" in page


def save_waiter(folder):
    """A model of one token's memory. It calls the tool tea or mud, at even odds, and after a result it says Enjoy."""
    tea, mud = (f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in ("tea", "mud"))
    following = {"<go>": [tea, mud], "<then>": ["Enjoy"], tea: ["<end>"], mud: ["<end>"], "Enjoy": ["<end>"]}
    template = (
        "{# <tool_call> #}{% for m in messages %}{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<then>' if messages[-1].role == 'tool' else '<go>' }}{% endif %}"
    )
    chats.save_tokenizer(folder, template, ["<end>"], ["<go>", "<then>"], [tea, mud, "Enjoy"])
    id_of = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=264, bos_token_id=None, eos_token_id=id_of("<end>"), **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(1 if "norm" in name else 0)
    for state, (token, choices) in enumerate(following.items()):
        model.model.embed_tokens.weight[id_of(token), state] = 1
        model.lm_head.weight[id_of(choices), state] = 4
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_agents_on_three_clients_learn_to_call_the_right_tool_and_nothing_leaves_the_machine(tmp_path):
    agents = {
        "openai": {"name": f"{AGENTS}/on_openai.py:run"},
        "anthropic": {"name": f"{AGENTS}/on_anthropic.py:run"},
        "agents": {"command": ["python", f"{AGENTS}/on_openai_agents.py"]},
    }
    sources = {name: {"train": "train.jsonl", "weight": 1, "agent": agent} for name, agent in agents.items()}
    recipe = runs.write_recipe(
        tmp_path,
        save_waiter(tmp_path / "model"),
        reward=None,
        data={"train": None, "validation": None, "sources": sources},
        generation={"samples_per_prompt": 6},
        optimizer={"lr": 0.1},
        train={"steps": 4, "prompts_per_step": 3},
    )
    prefix = [*offline.PREFIX, tmp_path / "attempts"] if offline.is_possible() else []
    steps = runs.train(recipe, prefix=prefix)
    for name in agents:
        assert [step[f"train/{name}/samples"] for step in steps] == [6] * 4
        assert (steps[0][f"train/{name}/calls"], steps[0][f"train/{name}/branches"]) == (2, 1)
        assert steps[0][f"train/{name}/reward"] < steps[-1][f"train/{name}/reward"] == 1
    assert not prefix or (tmp_path / "attempts").read_text() == "0"


@pytest.mark.slow
def test_killing_an_agent_an_engine_or_the_run_in_mid_episode_loses_no_step_and_leaves_no_process(
    small_model, tmp_path
):
    gate = tmp_path / "gate"

    def recipe_in(name):
        sections = {"train": {"steps": 40, "prompts_per_step": 2}, "output": {"save_every": 1}}
        return agent_recipe(tmp_path / name, small_model("qwen3"), "waiting", {"gate": str(gate)}, **sections)

    def stop_in_mid_episode():
        """The agents' process ids."""
        for file in tmp_path.glob("gate.*"):
            file.unlink()
        gate.touch()
        runs.wait_until(lambda: list(tmp_path.glob("gate.*")))
        return [int(file.suffix[1:]) for file in tmp_path.glob("gate.*")]

    recipe = recipe_in("killed")
    with runs.Running(recipe) as running:
        running.wait_for_step(1)
        stop_in_mid_episode()
        running.worker("generator-0").kill()
        gate.unlink()
        running.wait_for_step(len(runs.steps_of(running.run)) + 2)
        stop_in_mid_episode()
        done = len(runs.steps_of(running.run))
        runs.wait_until((running.run / f"checkpoints/step_{done:06}").exists)
        running.driver.kill()
        runs.wait_until(lambda: not running.processes(), 30)
    with runs.Running(recipe) as running:
        gate.unlink()
        running.wait_for_step(done + 2)
        psutil.Process(stop_in_mid_episode()[0]).kill()
        gate.unlink()
        running.wait_for_step(len(runs.steps_of(running.run)) + 1)
        running.driver.terminate()
        running.finish(status=75)
    assert f"step_{done:06}" in running.output

    steps = runs.steps_of(running.run)
    failed = [step["train/failed_samples"] for step in steps]
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert sum(failed) == 1
    # Until the agent's death cost its episode, the run is the one that nothing disturbed.
    whole = runs.train(recipe_in("whole"), f"train.steps={done + 2}")
    assert [step["train/reward"] for step in steps[: done + 2]] == [step["train/reward"] for step in whole]


@pytest.mark.slow
def test_agents_run_on_both_of_two_nodes(small_model, tmp_path):
    if not offline.is_possible():
        pytest.skip("this machine allows no network namespace")
    sections = {"cluster": {"nodes": 2}, "endpoint": {"host": "node"}, "train": {"steps": 1}}
    recipe = agent_recipe(tmp_path, small_model("qwen3_moe"), "waiting", {"gate": "absent"}, **sections)
    program = ON_TWO_NODES.replace('"cluster.nodes=3", "parallel.expert=2"', '"cluster.nodes=3"')
    (tmp_path / "loud.py").write_text(f"{(AGENTS / 'waiting.py').read_text()}\nprint('imported')")
    recipe.write_text(recipe.read_text().replace(f"{AGENTS}/waiting.py", "loud.py"))
    subprocess.run([*offline.PREFIX, tmp_path / "attempts", sys.executable, "-c", program, recipe], check=True)
    assert runs.steps_of(tmp_path / "run")[0]["train/samples"] == 12
    assert all("imported" in (tmp_path / f"run/logs/agents-{node}.log").read_text() for node in (0, 1))
