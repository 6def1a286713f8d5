"""The calls of one episode, and the exact tokens that each was sampled after.

A request that repeats an earlier call's messages and reply continues that call. Its prompt is that call's tokens, and
then those of the new messages, so nothing that was sampled is tokenised again. Any other request starts afresh. The
calls thus form trees, and each path through them is a branch:

    call 1   Q                  -> a
    call 2   Q a tool           -> b    continues 1
    call 3   Q a other          -> c    continues 1 too
    call 4   summary            -> d    continues none

    branches   Q [a] tool [b]      Q a other [c]      summary [d]         [ ] is trained, and each reply only once
"""

import json
from dataclasses import dataclass

import numpy as np
import xxhash

from nemo_rl_mg.data.chat import Chat
from nemo_rl_mg.data.messages import Message, Messages
from nemo_rl_mg.data.template import Variables
from nemo_rl_mg.data.tools import Tools
from nemo_rl_mg.inference.requests import Completion
from nemo_rl_mg.rollout.samples import Branch

_AS_JSON = json.JSONEncoder(sort_keys=True, default=str)


@dataclass(frozen=True, eq=False)
class Context:
    """What a call is sampled after: an earlier call, if it continues one, and what is new."""

    parent: "Call | None"
    new_messages: Messages
    new_tokens: np.ndarray
    opening: Messages  # of its tree's first call
    tools: Tools | None
    variables: Variables
    key: int  # of all its messages

    def earlier_calls(self) -> list["Call"]:
        calls = []
        call = self.parent
        while call is not None:
            calls.append(call)
            call = call.context.parent
        return calls[::-1]

    def tokens(self) -> np.ndarray:
        parts = []
        for call in self.earlier_calls():
            parts += [call.context.new_tokens, call.completion.ids]
        return np.concatenate([*parts, self.new_tokens])

    def messages(self) -> Messages:
        messages = []
        for call in self.earlier_calls():
            messages += [*call.context.new_messages, call.reply]
        return messages + self.new_messages


@dataclass(frozen=True, eq=False)
class Call:
    context: Context
    completion: Completion
    reply: Message
    key: int  # of its context's messages and its reply


class Transcript:
    def __init__(self, chat: Chat, most_tokens: int) -> None:
        """New messages are tokenised only until it is clear that they have more than `most_tokens`."""
        self._chat = chat
        self._most_tokens = most_tokens
        self.calls: list[Call] = []
        self._calls_by_key: dict[int, list[Call]] = {}

    def context_of(self, messages: Messages, tools: Tools | None, variables: Variables) -> Context:
        """It continues the last of the replies among these messages that is one of this episode's, if any is."""
        key = _hash(0, [tools, variables])
        parent = None
        first_new = 0
        for index, message in enumerate(messages):
            key = _with_message(key, message)
            if message["role"] != "assistant":
                continue
            call = self._call_that_gave(message, key)
            if call is None:
                key = _hash(key, message.get("reasoning_content"))  # it will be rendered, with its thinking
            else:
                parent, first_new, key = call, index + 1, call.key
        if parent is not None:
            return self._continue(parent, messages[first_new:], key)
        text = self._chat.template.render(messages, tools, variables)
        tokens = self._chat.tokenize_rendered(text, self._most_tokens)
        return Context(None, messages, tokens, messages, tools, variables, key)

    def context_after(self, call: Call, messages: Messages) -> Context:
        """For a caller that knows which call it continues."""
        key = call.key
        for message in messages:
            key = _with_message(key, message)
        return self._continue(call, messages, key)

    def add(self, context: Context, completion: Completion, reply: Message, stop: str | None = None) -> Call:
        """`stop` is the string at which the reply's text was cut. Some agents put it back."""
        call = Call(context, completion, reply, _with_message(context.key, reply))
        self.calls.append(call)
        self._calls_by_key.setdefault(call.key, []).append(call)
        if stop:
            with_stop = reply | {"content": reply["content"] + stop}
            self._calls_by_key.setdefault(_with_message(context.key, with_stop), []).append(call)
        return call

    def branches(self) -> list[Branch]:
        """A call goes on the branch that ends with its parent, unless an earlier call has."""
        branches = []
        branch_ending_in: dict[Call | None, Branch] = {}
        for call in self.calls:
            context = call.context
            branch = branch_ending_in.pop(context.parent, None)
            if branch is None:
                branch = Branch(context.tokens(), messages=context.messages())
                branch.extend(call.completion)
                branches.append(branch)
            else:
                branch.extend(call.completion, between=context.new_tokens)
                branch.messages += context.new_messages
            branch.messages.append(call.reply)
            branch_ending_in[call] = branch
        return branches

    def _continue(self, parent: Call, messages: Messages, key: int) -> Context:
        earlier = parent.context
        # The opening stands for the whole history, so that the cost does not grow with that.
        text = self._chat.template.render_after_reply(
            earlier.opening, parent.reply, messages, earlier.tools, earlier.variables
        )
        text = self._chat.without_repeated_stop(text, parent.completion.ids)
        tokens = self._chat.tokenize_after_reply(text, parent.completion.ids[-1], self._most_tokens)
        return Context(parent, messages, tokens, earlier.opening, earlier.tools, earlier.variables, key)

    def _call_that_gave(self, message: Message, key: int) -> Call | None:
        """Most clients don't send a reply's thinking back, so only other thinking counts as an edit."""
        calls = self._calls_by_key.get(key, [])
        thinking = message.get("reasoning_content", "").strip()
        if thinking:
            calls = [call for call in calls if call.reply.get("reasoning_content", "").strip() == thinking]
        # The same request may have been given the same answer twice, in other tokens.
        with_same_ids = [call for call in calls if _call_ids(call.reply) == _call_ids(message)]
        return (with_same_ids or calls)[-1] if calls else None


def _with_message(key: int, message: Message) -> int:
    """Clients strip a reply, write its arguments in their own way and may make new ids. None of that is an edit."""
    if message["role"] != "assistant":
        return _hash(key, [message["role"], message["content"], message.get("name")])
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return _hash(key, ["assistant", message["content"].strip(), calls])


def _hash(key: int, value: object) -> int:
    return xxhash.xxh3_64_intdigest(_AS_JSON.encode(value).encode(), seed=key)


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", [])]
