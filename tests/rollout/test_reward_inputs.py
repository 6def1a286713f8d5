"""What reward functions are told of real rollouts. A script stands in for the model."""

import json

import pytest

from tests.support import scripted
from tests.support.chats import published_chat, save_tokenizer, user

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}[assistant]"
FUNCTIONS = """
import json
from nemo_rl_mg import Feedback
from slime.utils.types import Sample

def note(**values):
    with open("seen.jsonl", "a") as file:
        print(json.dumps(values), file=file)
    return 1

def own(solution_str, response_without_thinking, finished):
    return note(whole=solution_str, rest=response_without_thinking, finished=finished)

def verl(data_source, solution_str, ground_truth, extra_info):
    return note(**extra_info)

def trl(completions, trainer_state, **kwargs):
    return [{"score": trainer_state.global_step, "steps": trainer_state.max_steps} for _ in completions]

async def slime(args, sample):
    assert isinstance(sample, Sample)
    assert sample.status is Sample.Status.TRUNCATED
    filled = {name: value for name, value in sample.to_dict().items() if value is not None}
    return note(**filled, limit=args.rollout_max_response_len)

class Twice:
    asked = False
    def reset(self, row, messages):
        pass
    def step(self, reply):
        self.asked = not self.asked
        return Feedback([{"role": "user", "content": "Sure?"}] if self.asked else [], 0.25)
"""


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(tmp_path, TURNS, ["<end>"], ["<b>"])
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    (tmp_path / "twice.py").write_text(FUNCTIONS.replace("from slime", "# from slime"))
    return lambda *arguments, **sections: scripted.scene(tmp_path, *arguments, **sections)


def seen(folder):
    return [json.loads(line) for line in (folder / "seen.jsonl").read_text().splitlines()]


def math_rewards(scene, replies, *overrides, prompt="Q"):
    waiting = iter(replies)
    with scene([prompt], lambda *_: next(waiting), f"generation.samples_per_prompt={len(replies)}", *overrides) as made:
        return [sample.reward for sample in made.roll_out()]


@pytest.mark.parametrize(
    ("opening", "closing", "prompt_end", "are_special"),
    [
        ("<think>", "</think>", "<think>\n", False),
        ("<think>", "</think>", "<think>\nOkay, ", True),
        ("[THINK]", "[/THINK]", "", True),
        ("<mm:think>", "</mm:think>", "<mm:think>", True),
        ("<|channel>thought", "<channel|>", "", False),
    ],
)
def test_the_math_reward_ignores_thinking_however_it_is_marked(
    scene, tmp_path, opening, closing, prompt_end, are_special
):
    markers = {"special" if are_special else "added": [opening, closing]}
    save_tokenizer(tmp_path, TURNS + "{{ " + json.dumps(prompt_end) + " }}", ["<end>"], **markers)
    start = "" if prompt_end else opening
    replies = [rf"{start}\boxed{{42}}", rf"{start}\boxed{{42}}{closing}No idea.", rf"{start}\boxed{{41}}{closing}42"]
    assert math_rewards(scene, replies) == [0, 0, 1]


def test_only_gpt_oss_s_final_channel_counts(scene, tmp_path):
    published_chat(tmp_path, "gptoss")
    analysis = r"<|channel|>analysis<|message|>\boxed{42}"
    final = "<|end|><|start|>assistant<|channel|>final<|message|>"
    replies = [analysis, f"{analysis}{final}41", f"{analysis.replace('42', '41')}{final}42"]
    assert math_rewards(scene, replies) == [0, 0, 1]


def test_a_prompt_without_a_template_may_open_the_block(scene, tmp_path):
    save_tokenizer(tmp_path, None, ["<end>"])
    assert math_rewards(scene, ["42", "41</think>42"], "data.chat_template=false", prompt="Q <think>") == [0, 1]


def test_a_block_that_the_prompt_closes_or_only_mentions_is_not_open(scene, tmp_path):
    save_tokenizer(tmp_path, TURNS + "<think></think>", ["<end>"])
    assert math_rewards(scene, ["42", "41"], prompt="Use <think>") == [1, 0]


@pytest.mark.slow
def test_the_recipes_reasoning_parser_tells_the_thinking(scene, tmp_path):
    published_chat(tmp_path, "qwen3")
    assert math_rewards(scene, ["42", "41</think>42"], "generation.reasoning_parser=deepseek_r1") == [0, 1]


def test_a_function_gets_the_whole_response_and_may_ask_for_it_without_thinking(scene, tmp_path):
    save_tokenizer(tmp_path, TURNS + "<think>", ["<end>"])
    with scene(["Q"], lambda *_: "41</think>42", "reward=mine.py:own") as made:
        made.roll_out()
    assert seen(tmp_path)[0] == {"whole": "41</think>42", "rest": "42", "finished": True}


def test_slimes_sample_and_verls_extra_info_describe_the_rollout(scene, tmp_path):
    row = {"prompt": [user("Q")], "label": "17", "metadata": {"level": 3}}
    rewards = ["mine.py:slime", "mine.py:verl"]
    with scene([row], lambda *_: "<b>1789", "generation.max_new_tokens=3", reward=rewards) as made:
        samples = made.roll_out()
    of_slime = sorted((one for one in seen(tmp_path) if "label" in one), key=lambda one: one["index"])
    assert len(of_slime) == len(samples)
    assert of_slime[1] == {
        "prompt": "[user]Q<end>[assistant]",
        "response": "<b>17",
        "label": "17",
        "metadata": {"level": 3},
        "status": "truncated",
        "tokens": samples[1].branches[0].tokens.tolist(),
        "response_length": 3,
        "loss_mask": [1, 1, 1],
        "rollout_log_probs": [-1, -1, -1],
        "group_index": 0,
        "index": 1,
        "remove_sample": False,
        "limit": 3,
    }
    assert {"level": 3, "num_turns": 2, "rollout_reward_scores": {}} in seen(tmp_path)


@pytest.mark.slow
def test_verls_extra_info_counts_an_episodes_turns(scene, tmp_path):
    row = {"prompt": "Q", "extra_info": {"level": 3}}
    with scene([row], lambda *_: "1", "reward=mine.py:verl", "environment.name=twice.py:Twice") as made:
        made.roll_out()
    assert seen(tmp_path)[0] == {"level": 3, "num_turns": 4, "rollout_reward_scores": {"episode": 0.5}}


@pytest.mark.parametrize("staleness", [0, 1])
def test_trls_trainer_state_has_the_step_that_trains_on_the_sample(scene, staleness):
    train = {"steps": 3, "prompts_per_step": 2, "max_staleness": staleness}
    with scene(["Q", "R"], lambda *_: "1", "reward=mine.py:trl", train=train) as made:
        for step in (1, 2, 3):
            samples = made.run(made.scheduler.take(step)).samples
            assert {(sample.reward, sample.metrics["trl/steps"]) for sample in samples} == {(step - 1, 3)}
        (group,) = made.run(made.episodes.roll_out_validation([made.prompts.draw(0)], 3))
    assert group[0].reward == 3
