"""An episode of several turns, between the policy and an environment."""

import copy
import math
from numbers import Real

from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.messages import Message, Messages, read_messages
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rollout.environment import Feedback, Reply, ToolCall, load_environment, tools_of
from nemo_rl_mg.rollout.environment_calls import EnvironmentCalls, EnvironmentFailed
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.sampler import GroupSampler
from nemo_rl_mg.rollout.samples import Sample
from nemo_rl_mg.rollout.transcript import Context, Transcript


class Conversations:
    def __init__(self, task: Task, chat: Chat, reader: ReplyReader, longest_prompt: int) -> None:
        assert task.environment is not None
        self._settings = task.environment
        self._environment_class = load_environment(task.environment)
        self._max_new_tokens = task.max_new_tokens
        self._chat = chat
        self._reader = reader
        self._longest_prompt = longest_prompt

    async def roll_out(self, prompt: Prompt, sampler: GroupSampler, index: int) -> Sample:
        sample = Sample(prompt)
        transcript = Transcript(self._chat, self._longest_prompt + self._max_new_tokens)
        environment = EnvironmentCalls(self._environment_class, self._settings)
        try:
            await environment.create()
            await self._converse(environment, sample, transcript, sampler, index)
        except EnvironmentFailed as error:
            sample.reward = None
            sample.messages = []  # no reward function is to see half of an episode, now or later
            sample.failure = f"The environment failed. {error}"
        finally:
            await environment.close()
        if sample.reward is not None:
            sample.metrics["environment"] = sample.reward
        sample.branches = transcript.branches()
        sample.used_share = sample.sampled_tokens / self._max_new_tokens
        return sample

    async def _converse(
        self, environment: EnvironmentCalls, sample: Sample, transcript: Transcript, sampler: GroupSampler, index: int
    ) -> None:
        context = await _reset(environment, sample.prompt, transcript)
        tokens = context.tokens()
        if len(tokens) > self._longest_prompt:
            raise EnvironmentFailed("Its first messages have more tokens than data.max_prompt_tokens.")
        end = len(tokens) + self._max_new_tokens  # the environment's tokens count too
        sample.reward = 0.0

        for turn in range(self._settings.max_turns):
            completion = await sampler.sample(tokens, end - len(tokens), index, turn)
            markup = self._chat.decode(completion.ids, markup=True)
            message = self._reader.read(
                markup, completion.ids, tokens, context.tools, reads_calls=completion.finished, any_form=True
            )
            call = transcript.add(context, completion, message)
            reply = Reply(self._chat.decode(completion.ids), _tool_calls(message), message["content"])
            sample.messages.append({"role": "assistant", "content": reply.text})
            if not completion.finished:
                break

            feedback = await _step(environment, reply)
            sample.reward += feedback.reward
            if not feedback.messages:
                sample.finished = True
                return
            sample.messages += feedback.messages
            try:
                context = transcript.context_after(call, _with_call_ids(read_messages(feedback.messages), reply))
            except InputError as error:
                raise EnvironmentFailed(f"Its step gave messages that can't be used: {error}") from None
            tokens = context.tokens()
            if len(tokens) >= end:
                break
        sample.reward += await _on_limit(environment, reply)  # it ran out of turns or of tokens


async def _reset(environment: EnvironmentCalls, prompt: Prompt, transcript: Transcript) -> Context:
    assert not isinstance(prompt.formatted, str)  # an environment needs a chat template
    row, messages = copy.deepcopy((prompt.example.row, prompt.formatted))  # the group's other episodes need them
    opening = await environment.call(lambda: environment.instance.reset(row, messages))
    tools = await environment.call(lambda: tools_of(environment.instance, prompt.example))
    if opening is None:
        opening = prompt.formatted
    if not isinstance(opening, list | tuple) or not opening:
        raise EnvironmentFailed(f"Its reset must give messages or None, not {opening!r:.200}.")
    try:
        return transcript.context_of(read_messages(opening), tools, {})
    except InputError as error:
        raise EnvironmentFailed(f"Its reset gave messages that can't be used: {error}") from None


async def _step(environment: EnvironmentCalls, reply: Reply) -> Feedback:
    feedback = await environment.call(lambda: environment.instance.step(reply))
    if not (hasattr(feedback, "messages") and _is_finite(getattr(feedback, "reward", None))):
        raise EnvironmentFailed(f"Its step must give Feedback with a finite reward, not {feedback!r:.200}.")
    return Feedback(feedback.messages, float(feedback.reward))


async def _on_limit(environment: EnvironmentCalls, reply: Reply) -> float:
    if not hasattr(environment.instance, "on_limit"):
        return 0.0
    result = await environment.call(lambda: environment.instance.on_limit(reply))
    reward = getattr(result, "reward", result) or 0.0  # it may hand on what `step` gives
    if not _is_finite(reward):
        raise EnvironmentFailed(f"Its on_limit must give a finite reward or None, not {result!r:.200}.")
    return float(reward)


def _is_finite(reward: object) -> bool:
    return isinstance(reward, Real) and math.isfinite(reward)


def _tool_calls(message: Message) -> list[ToolCall]:
    calls = copy.deepcopy(message.get("tool_calls", []))  # an environment may change their arguments
    return [ToolCall(call["function"]["name"], call["function"]["arguments"], call["id"]) for call in calls]


def _with_call_ids(messages: Messages, reply: Reply) -> Messages:
    """Some templates name the call that a result answers. Results are taken to come in the calls' order."""
    results = [message for message in messages if message["role"] == "tool"]
    for result, call in zip(results, reply.tool_calls, strict=False):
        result.setdefault("tool_call_id", call.id)
    return messages
