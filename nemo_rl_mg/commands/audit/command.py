"""Chooses the rows, finds the form of reply that the reward wants, and has each reply scored."""

import itertools
from collections import defaultdict

import numpy as np

from nemo_rl_mg.commands.audit.judging import Audit, RowTrials, Trial, scale_of
from nemo_rl_mg.commands.audit.replies import Reply, check_form, find_other, replies_to, usual_forms
from nemo_rl_mg.commands.scoring import ScoreGroups, read_prompts, scoring
from nemo_rl_mg.config import Recipe, ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt, Prompts
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.models.tokenizer import load_chat
from nemo_rl_mg.resolve.recipe import resolve
from nemo_rl_mg.rewards.pool import rewards_for
from nemo_rl_mg.rewards.process import timed_out
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.thinking import ThinkingReader

ROWS_TO_FIND_FORM = 8
ROWS_AT_ONCE = 256


def audit(written: Recipe, most_rows: int, form: str | None = None) -> Audit:
    """`most_rows` is for each split. `form` is that of a right reply, such as `Answer: {answer}`."""
    recipe = resolve(written, here=False)
    if not any(task.rewards for task in recipe.tasks):
        raise InputError("The recipe has no reward function to audit.")
    chat = load_chat(recipe)
    split_names = [split for split in ("train", "validation") if recipe.data.files(split)] or ["train"]
    splits = [read_prompts(recipe, chat, split) for split in split_names]
    prompts = [prompt for split in splits for prompt in spread_prompts(split, most_rows)]
    result = audit_prompts(recipe, chat, prompts, form)
    if not result.rows:
        raise InputError("No row that was tried both fits in data.max_prompt_tokens and has a reward function.")
    result.data_rows = sum(len(split.dataset) for split in splits)
    return result


def spread_prompts(prompts: Prompts, most: int) -> list[Prompt]:
    """From rows evenly spaced, since a file may be sorted by source. Those that a run would drop are left out."""
    rows = len(prompts.dataset)
    count = min(rows, most)
    indices = [number * rows // count for number in range(count)]
    candidates = [prompts.of_row(index, position=index) for index in indices]
    return [prompt for prompt in candidates if prompt is not None]


def audit_prompts(recipe: ResolvedRecipe, chat: Chat, prompts: list[Prompt], form: str | None = None) -> Audit:
    """Without those that only an agent or an environment scores."""
    by_source: defaultdict[str | None, list[Prompt]] = defaultdict(list)
    for prompt in prompts:
        task = recipe.task_of(prompt.example.source)
        has_functions = rewards_for(prompt.example.source, task.rewards) if task.is_interactive else task.rewards
        if has_functions:
            by_source[prompt.example.source].append(prompt)
    result = Audit()
    if not by_source:
        return result
    with scoring(recipe, chat) as score:
        for source, of_source in by_source.items():
            trials = _Trials(chat, score, of_source)
            if form is not None:
                check_form(form, of_source[0].example)
            trials.check_ends(form, recipe.scoring.timeout_seconds)
            own_form = trials.find_form() if form is None else form
            result.add_source(source, own_form, trials.run(own_form))
    return result


class _Trials:
    """On the rows of one data source."""

    def __init__(self, chat: Chat, score: ScoreGroups, prompts: list[Prompt]) -> None:
        self._chat = chat
        self._thinking = ThinkingReader(chat)
        self._score = score
        self._prompts = prompts

    def check_ends(self, form: str | None, timeout_seconds: float) -> None:
        """One call comes first, or a reward that hangs would take its time limit thousands of times."""
        prompt = self._prompts[0]
        reply = replies_to(prompt, form or usual_forms(prompt)[0], other=None)[0]
        sample = self._trial(prompt, reply).sample
        self._score([[sample]])
        (timeout,) = timed_out(timeout_seconds, samples=1)
        if sample.failure and sample.failure.endswith(str(timeout.failure)):
            raise InputError(sample.failure)

    def find_form(self) -> str:
        """The usual form in which a right answer earns most, on a few rows."""
        indices = range(0, len(self._prompts), max(1, len(self._prompts) // ROWS_TO_FIND_FORM))
        merits = {}
        for form in usual_forms(self._prompts[0]):
            # Only the row's own answer, and the wrong reply that it is held against.
            rows = [self._row(form, index)[:2] for index in indices]
            self._score_rows(rows)
            rewards = [row[0].sample.reward for row in rows if row[0].sample.reward is not None]
            merits[form] = (scale_of(rows) is not None, len(rewards), sum(rewards))
        return max(merits, key=merits.__getitem__)

    def run(self, form: str) -> list[RowTrials]:
        rows = []
        for indices in itertools.batched(range(len(self._prompts)), ROWS_AT_ONCE):
            some_rows = [self._row(form, index) for index in indices]
            self._score_rows(some_rows)
            rows += some_rows
        return rows

    def _score_rows(self, rows: list[RowTrials]) -> None:
        self._score([[trial.sample for trial in row] for row in rows])

    def _row(self, form: str, index: int) -> RowTrials:
        prompt = self._prompts[index]
        other = find_other(form, index, self._prompts)
        return [self._trial(prompt, reply) for reply in replies_to(prompt, form, other)]

    def _trial(self, prompt: Prompt, reply: Reply) -> Trial:
        """As if the policy had sampled the reply, and then stopped."""
        kind, text = reply
        whole = self._after_thinking(prompt, text) if text else text
        ids = self._chat.tokenizer.encode(whole, add_special_tokens=False, verbose=False)
        stop = sorted(self._chat.stop_ids)[:1]
        sampled = np.array(ids + stop, np.int32)
        completion = Completion(0, sampled, logprobs=np.zeros(len(sampled), np.float32), finished=True)
        sample = Sample.of_one_reply(prompt, completion)
        decoded = self._chat.decode(sampled)  # as in a run, without the special tokens
        sample.messages = [{"role": "assistant", "content": decoded}]
        return Trial(kind, decoded, sample)

    def _after_thinking(self, prompt: Prompt, text: str) -> str:
        """If the prompt has opened a think block, a reply has no answer until it closes that."""
        _, answer = self._thinking.split("A reply.", prompt.ids)
        if answer:
            return text
        markers = self._thinking.markers
        if text.startswith(markers.opening):
            return text.removeprefix(markers.opening)
        return f"{markers.closing}\n\n{text}"
