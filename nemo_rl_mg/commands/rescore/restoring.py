"""Makes saved episodes into the samples that a run would hand to its reward, with their rows from the data."""

from functools import cache, partial

from nemo_rl_mg.commands.sample_files import Episode, Line, SampleFile
from nemo_rl_mg.commands.scoring import read_prompts
from nemo_rl_mg.config import ResolvedRecipe
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.models.configs import shape_of
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.saved import read_branch

EPISODE_SCORERS = ("agent", "environment")  # their scores are kept, since only a new episode could change them


class Restorer:
    def __init__(self, recipe: ResolvedRecipe, chat: Chat) -> None:
        self._recipe = recipe
        self._vocab_size = shape_of(recipe).vocab_size
        self._prompts_of = cache(partial(read_prompts, recipe, chat))  # by split

    def samples_of(self, group: list[Episode], file: SampleFile) -> list[Sample | None]:
        """None for an episode that can't be scored: it failed, or release 6633f5b saved too little of it."""
        try:
            prompt = self._find_prompt(group[0][0], file)
            return [self._sample_of(episode, prompt, file) for episode in group]
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{file.path} is damaged, in group {group[0][0]['group']}: {reason}") from error

    def _find_prompt(self, line: Line, file: SampleFile) -> Prompt:
        split = "validation" if line.get("split", file.split) == "validation" else "train"
        prompts = self._prompts_of(split)
        # Release 6633f5b wrote no row. A group's number is its position in the stream of rows.
        row = line["row"] if "row" in line else prompts.dataset.stream.row_at(line["group"])
        prompt = prompts.of_row(row, line["group"]) if 0 <= row < len(prompts.dataset) else None
        if prompt is None or not self._has_same_prompt(line, prompt):
            raise InputError(
                f"{file.path}: group {line['group']} came from {line.get('place', f'row {row + 1}')}, but data.{split} "
                "no longer has its prompt there. Answers may be mended, but prompts must stay as the run read them."
            )
        return prompt

    def _has_same_prompt(self, line: Line, prompt: Prompt) -> bool:
        """Not by its tokens, since a chat template may write today's date."""
        example = prompt.example
        if "prompt_hash" in line:
            return bool(line["prompt_hash"] == example.prompt_hash())
        if self._recipe.task_of(example.source).is_interactive:
            return True  # it may have replaced the prompt, and such an episode is not scored anyway
        text = example.prompt if isinstance(example.prompt, str) else example.prompt[-1]["content"]
        return "".join(text.split()) in "".join(line["prompt"].split())

    def _sample_of(self, episode: Episode, prompt: Prompt, file: SampleFile) -> Sample | None:
        # A reward gets only the branch that has the last reply.
        line = next((line for line in episode if "scored_messages" in line), episode[-1])
        sample = Sample(prompt, finished=line["finished"])
        # Release 6633f5b wrote neither.
        sample.steps_done = int(line.get("steps_done", (file.step or 1) - 1))
        sample.epoch = float(line.get("epoch", 0))
        if not self._recipe.task_of(prompt.example.source).is_interactive:
            sample.messages = [{"role": "assistant", "content": line["response"]}]
        elif line.get("scored_messages"):
            sample.messages = line["scored_messages"]
            for name, score in line["scores"].items():
                if name.partition("/")[0] in EPISODE_SCORERS:
                    sample.metrics[name] = score
                if name in EPISODE_SCORERS:
                    sample.reward = score
        else:
            return None
        sample.branches = [read_branch(line, self._vocab_size)]
        return sample
