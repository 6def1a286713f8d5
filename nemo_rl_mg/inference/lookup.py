"""`generation.speculation: lookup`: drafts what has followed the same tokens before.

It looks in a request's prompt, in every response to that prompt so far, and in those of earlier steps. How often each
kind of guess comes true is counted on all sampled tokens, drafted or not, and a guess is drafted only while it is
likely enough to pay for checking it.

Nothing here reads a clock or a random number, since all of an engine's ranks must draft the same.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl_mg.inference.requests import Request

MATCH_LENGTHS = (8, 5, 3, 2, 1)  # that are looked for, the longest first
LONGEST_MATCH = MATCH_LENGTHS[0]
INDEXED_PROMPT_TOKENS = 2048  # at its end
REMEMBERED_GUESSES = 1000  # of each kind, so that the counts follow a policy as it changes
# How many tokens' arithmetic takes as long as a step's reading of the weights. The GPU's is predicted for an H100.
TOKENS_PER_READ = {"cpu": 24, "cuda": 300}
LEAST_USEFUL_GAIN = 0.2  # with so many rows that no draft could save this share of its tokens' cost, none is looked for

Tokens = Sequence[int] | np.ndarray
Kind = tuple[int, int, int]  # of a guess: its match's length, how often it followed that, and its share, in quarters


class _Followers:
    """What has followed each run of tokens, in the texts of one prompt."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, ...], dict[int, int]] = {}

    def add(self, before: tuple[int, ...], token: int) -> None:
        for length in MATCH_LENGTHS:
            if length <= len(before):
                counts = self._counts.setdefault(before[-length:], {})
                counts[token] = counts.pop(token, 0) + 1  # the newest comes last

    def add_text(self, before: tuple[int, ...], tokens: Sequence[int]) -> tuple[int, ...]:
        """Gives its last tokens."""
        for token in tokens:
            self.add(before, token)
            before = _followed_by(before, token)
        return before

    def guess(self, before: tuple[int, ...]) -> tuple[int, Kind] | None:
        """The commonest follower of the longest match, and of several the newest."""
        for length in MATCH_LENGTHS:
            counts = self._counts.get(before[-length:]) if length <= len(before) else None
            if counts:
                token = max(reversed(counts), key=counts.__getitem__)
                return token, (length, min(counts[token], 4), 4 * counts[token] // sum(counts.values()))
        return None


@dataclass
class _Text:
    """One request's."""

    request: Request
    followers: _Followers | None = None  # until it is first drafted for
    last_tokens: tuple[int, ...] = ()
    indexed: int = 0  # of its response's tokens


@dataclass
class _Record:
    """Of the guesses of one kind."""

    made: float = 2
    right: float = 0.5

    def count(self, was_right: bool) -> None:
        kept = 1 - 1 / REMEMBERED_GUESSES
        self.made = self.made * kept + 1
        self.right = self.right * kept + was_right


class Lookup:
    def __init__(self, most_tokens: int, device: str) -> None:
        self._most_tokens = most_tokens
        self._tokens_per_read = TOKENS_PER_READ[device]
        self._texts: dict[int, _Text] = {}  # by request
        self._followers: dict[bytes, _Followers] = {}  # by prompt
        self._requests_by_prompt: Counter[bytes] = Counter()
        self._records: dict[Kind, _Record] = defaultdict(_Record)

    def add(self, request: Request) -> None:
        self._texts[request.id] = _Text(request)
        self._requests_by_prompt[request.prompt.tobytes()] += 1

    def remove(self, request_id: int) -> None:
        text = self._texts.pop(request_id, None)
        if text is None:
            return
        prompt = text.request.prompt.tobytes()
        self._requests_by_prompt[prompt] -= 1
        if self._requests_by_prompt[prompt] == 0:
            del self._requests_by_prompt[prompt]
            self._followers.pop(prompt, None)

    def draft(self, responses: Mapping[int, Tokens]) -> dict[int, list[int]]:
        """For each request of the next step, given its response so far.

        With R rows, a step's reading of the weights costs each as much as T / R tokens' arithmetic. A drafted token
        costs 1 more, and saves 1 + T / R if it is right. So it pays if its chance is above R / (R + T).
        """
        least_chance = len(responses) / (len(responses) + self._tokens_per_read)
        if least_chance > 1 - LEAST_USEFUL_GAIN:
            return {request_id: [] for request_id in responses}
        for request_id, response in responses.items():  # all first, so that each can draft from the others' newest
            self._catch_up(self._texts[request_id], response)
        return {request_id: self._draft(self._texts[request_id], least_chance) for request_id in responses}

    def _catch_up(self, text: _Text, response: Tokens) -> None:
        if text.followers is None:
            text.followers = self._followers_of(text.request)
            text.last_tokens = tuple(text.request.prompt[-LONGEST_MATCH:].tolist())
        for token in map(int, response[text.indexed :]):
            guess = text.followers.guess(text.last_tokens)
            if guess:
                guessed, kind = guess
                self._records[kind].count(was_right=guessed == token)
            text.followers.add(text.last_tokens, token)
            text.last_tokens = _followed_by(text.last_tokens, token)
        text.indexed = len(response)

    def _followers_of(self, request: Request) -> _Followers:
        prompt = request.prompt.tobytes()
        if prompt not in self._followers:
            followers = self._followers[prompt] = _Followers()
            end_of_prompt = followers.add_text((), request.prompt[-INDEXED_PROMPT_TOKENS:].tolist())
            for response in request.earlier_responses:
                followers.add_text(end_of_prompt, response.tolist())
        return self._followers[prompt]

    def _draft(self, text: _Text, least_chance: float) -> list[int]:
        assert text.followers is not None
        room = text.request.max_new_tokens - text.indexed - 1  # the step samples one token more than it is given
        draft: list[int] = []
        before = text.last_tokens
        chance = 1.0  # that all so far is right
        while len(draft) < min(room, self._most_tokens):
            guess = text.followers.guess(before)
            if guess is None:
                break
            token, kind = guess
            chance *= self._records[kind].right / self._records[kind].made
            if chance < least_chance:
                break
            draft.append(token)
            before = _followed_by(before, token)
        return draft


def _followed_by(before: tuple[int, ...], token: int) -> tuple[int, ...]:
    return (*before[1 - LONGEST_MATCH :], token)
