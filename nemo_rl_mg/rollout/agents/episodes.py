"""An episode of an agent, from the driver's side: a key at the endpoint, a job on a node, and the sample they leave."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nemo_rl_mg.config.tasks import Task
from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.prompts import Prompt
from nemo_rl_mg.rewards.calling import outcome_of
from nemo_rl_mg.rollout.agents.jobs import Job, Result
from nemo_rl_mg.rollout.endpoint.session import Session
from nemo_rl_mg.rollout.replies import ReplyReader
from nemo_rl_mg.rollout.sampler import GroupSampler
from nemo_rl_mg.rollout.samples import Sample

if TYPE_CHECKING:  # its import is slow, and a run without agents has no need of it
    from nemo_rl_mg.rollout.endpoint.server import EndpointServer

RunJob = Callable[[Job], Awaitable[Result]]  # on one node. Cancelling the wait kills the episode's processes.


class Agents:
    """What all of a run's agents share."""

    def __init__(self, endpoint: "EndpointServer", nodes: list[RunJob], agents_per_node: int) -> None:
        self.endpoint = endpoint
        self.slots = asyncio.Semaphore(agents_per_node * len(nodes))
        self._nodes = nodes
        self._running = [0] * len(nodes)

    @contextmanager
    def least_busy_node(self) -> Iterator[RunJob]:
        node = self._running.index(min(self._running))
        self._running[node] += 1
        try:
            yield self._nodes[node]
        finally:
            self._running[node] -= 1


class AgentEpisodes:
    def __init__(self, task: Task, chat: Chat, reader: ReplyReader, longest_prompt: int, agents: Agents) -> None:
        assert task.agent is not None
        self._task = task
        self._agent = task.agent
        self._chat = chat
        self._reader = reader
        self._context_tokens = longest_prompt + task.max_new_tokens
        self._agents = agents

    async def roll_out(self, prompt: Prompt, sampler: GroupSampler, index: int) -> Sample:
        assert not isinstance(prompt.formatted, str)  # an agent needs a chat template
        endpoint = self._agents.endpoint
        async with self._agents.slots:
            session = Session(self._task, self._context_tokens, self._chat, self._reader, sampler, index)
            async with endpoint.serving(session) as api_key:
                job = Job(
                    label=f"group {prompt.position}, episode {index}",
                    function=self._agent.name,
                    options=self._agent.options,
                    command=self._agent.command,
                    row=prompt.example.row,
                    messages=prompt.formatted,
                    root_url=endpoint.url,
                    api_key=api_key,
                    model=endpoint.model,
                )
                result = await self._run(job, session)
        return self._sample(prompt, session, result)

    async def _run(self, job: Job, session: Session) -> Result:
        """The time for which it waits for the policy is not held against it."""
        limit = self._agent.timeout_seconds
        with self._agents.least_busy_node() as run_job:
            running = asyncio.ensure_future(run_job(job))
            try:
                while session.idle_seconds < limit:
                    await asyncio.wait([running], timeout=limit - session.idle_seconds)
                    if running.done():
                        return running.result()
            finally:
                running.cancel()
        return Result(failure=f"It made no call for agent.timeout_seconds, {limit:g}.")

    def _sample(self, prompt: Prompt, session: Session, result: Result) -> Sample:
        sample = Sample(prompt, session.transcript.branches())
        calls = session.transcript.calls
        outcome = outcome_of(result.reward)
        failure = result.failure or outcome.failure
        if not (failure or calls):
            failure = f"It got no reply from the policy. {session.last_refusal or 'Does it use base_url and api_key?'}"
        if failure:
            sample.failure = f"The agent failed. {failure}"
            return sample

        last = calls[-1]
        after_opening = last.context.messages()[len(last.context.opening) :]
        # The last reply is whole, with its thinking, as a reward function gets that of a single turn.
        sample.messages = [*after_opening, {"role": "assistant", "content": session.last_text}]
        sample.last_branch = [branch.completions[-1] is last.completion for branch in sample.branches].index(True)
        sample.finished = last.completion.finished and not session.has_run_out
        sample.used_share = max(len(call.completion.ids) for call in calls) / self._task.max_new_tokens
        sample.reward = outcome.score
        sample.extracted = outcome.extracted
        sample.metrics = {f"agent/{name}": value for name, value in outcome.metrics.items()}
        if outcome.score is not None:
            sample.metrics["agent"] = outcome.score
        return sample
