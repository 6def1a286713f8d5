"""Answers one episode's requests, whichever API they came by."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.messages import Message, Messages
from nemo_rl_mg.data.template import Variables
from nemo_rl_mg.data.tools import Tools
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.rollout.endpoint.errors import ApiError, ContextFull
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.sampler import GroupSampler
from nemo_rl_mg.rollout.transcript import Transcript


@dataclass(frozen=True)
class Question:
    messages: Messages
    tools: Tools | None = None
    variables: Variables = field(default_factory=dict)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    most_tool_calls: int | None = None  # that the reply may show


@dataclass(frozen=True)
class Answer:
    reply: Message
    prompt: np.ndarray
    completion: Completion
    stop: str | None  # the string that ended it


class Session:
    def __init__(
        self, task: Task, context_tokens: int, chat: Chat, reader: ReplyReader, sampler: GroupSampler, index: int
    ) -> None:
        """`index` is the episode's in its group."""
        assert task.agent is not None
        self._max_calls = task.agent.max_calls
        self._max_new_tokens = task.max_new_tokens
        self._context_tokens = context_tokens
        self.chat = chat
        self._reader = reader
        self._sampler = sampler
        self._index = index
        self.transcript = Transcript(chat, context_tokens)
        self.stored_responses: dict[str, tuple[str | None, Messages]] = {}  # by id: the one before, and what it added
        self.last_text = ""
        self.last_refusal: str | None = None
        self.has_run_out = False  # of context or of calls, since its last reply
        self._times_asked: Counter[int] = Counter()
        self._sampling: set[asyncio.Future[Completion]] = set()
        self._last_active = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._sampling else time.monotonic() - self._last_active

    def close(self) -> None:
        """A reply that the agent never got is not trained on."""
        for sampling in self._sampling:
            sampling.cancel()

    def count_tokens(self, question: Question) -> int:
        return len(self.transcript.context_of(question.messages, question.tools, question.variables).tokens())

    async def answer(self, question: Question) -> Answer:
        if self._times_asked.total() >= self._max_calls:
            self.has_run_out = True
            raise ApiError(f"This episode has made its agent.max_calls, {self._max_calls}.", code="max_calls_exceeded")
        context = self.transcript.context_of(question.messages, question.tools, question.variables)
        prompt = context.tokens()
        if len(prompt) == 0:
            raise ApiError("The messages have no tokens.", param="messages")
        room = self._context_tokens - len(prompt)
        if room < 1:
            self.has_run_out = True
            raise ContextFull(len(prompt), self._context_tokens)
        max_new_tokens = min(room, self._max_new_tokens, question.max_tokens or room)

        # The seed follows from the messages, so it does not depend on the order in which concurrent calls arrive.
        turn = context.key + self._times_asked[context.key]
        self._times_asked[context.key] += 1
        completion = await self._sample(prompt, max_new_tokens, turn, question.stop)

        text, stop = _up_to_stop(self.chat.decode(completion.ids, markup=True), question.stop)
        reads_calls = bool(question.tools) and question.most_tool_calls != 0 and completion.finished
        reply = self._reader.read(text, completion.ids, prompt, question.tools, reads_calls=reads_calls)
        if "tool_calls" in reply:
            reply["tool_calls"] = reply["tool_calls"][: question.most_tool_calls]
        self.transcript.add(context, completion, reply, stop)
        self.last_text, _ = _up_to_stop(self.chat.decode(completion.ids), question.stop)
        self.has_run_out = False
        return Answer(reply, prompt, completion, stop)

    async def _sample(self, prompt: np.ndarray, max_new_tokens: int, turn: int, stop: tuple[str, ...]) -> Completion:
        sampling = asyncio.ensure_future(self._sampler.sample(prompt, max_new_tokens, self._index, turn, stop))
        self._sampling.add(sampling)
        try:
            return await sampling
        finally:
            self._sampling.remove(sampling)
            self._last_active = time.monotonic()


def _up_to_stop(text: str, stops: tuple[str, ...]) -> tuple[str, str | None]:
    """With the stop string that comes first, if it has any."""
    found = [(text.index(stop), stop) for stop in stops if stop in text]
    if not found:
        return text, None
    start, stop = min(found)
    return text[:start], stop
