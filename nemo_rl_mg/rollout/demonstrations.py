"""Samples that the data itself holds, for supervised fine-tuning."""

from nemo_rl_mg.data.prompts import Prompt, Prompts
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.rollout.samples import NO_TOKENS, Branch, Sample, StepSamples


class Demonstrations:
    def __init__(self, prompts: Prompts, prompts_per_step: int, position: int) -> None:
        self._prompts = prompts
        self._prompts_per_step = prompts_per_step
        self.position = position  # in the stream of prompts, where a resumed run starts

    def take(self, step: int) -> StepSamples:
        samples = []
        dropped = 0
        for _ in range(self._prompts_per_step):
            prompt = self._prompts.draw(self.position)
            dropped += prompt.position - self.position
            self.position = prompt.position + 1
            samples.append(demonstration(prompt))
        epoch = self.position / len(self._prompts.dataset)
        return StepSamples(samples, {"dropped_prompts": dropped, "epoch": epoch})


def demonstration(prompt: Prompt) -> Sample:
    """As if the policy had given the row's replies."""
    replies = prompt.turns[::2]
    before_replies = [NO_TOKENS, *prompt.turns[1::2]]
    branch = Branch(prompt.ids)
    for between, reply in zip(before_replies, replies, strict=True):
        branch.extend(Completion(id=0, ids=reply, logprobs=None, finished=True), between)
    return Sample(prompt, [branch], finished=True)
