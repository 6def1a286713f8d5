"""A process that calls the reward functions.

Its first message is the list of rewards. The reply is each function's `Signature`, or an `InputError`. Then:

    one at a time   gets (reward's index, inputs), and replies with an outcome for each input
    --concurrent    gets (call's number, reward's index, inputs), and replies (number, outcomes) whenever that ends.
                    (number, None, None) cancels the call, and is answered with (number, None).
"""

import asyncio
import sys
import traceback
from multiprocessing.connection import Connection

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.processes import allow_many_files, die_with_parent
from nemo_rl_mg.rewards.calling import Outcome, RewardFunction, RewardInput


def main(connection: Connection, is_concurrent: bool) -> None:
    die_with_parent()
    runner = asyncio.Runner()  # one event loop for all calls, since an async function may keep a client
    rewards = connection.recv()
    try:
        functions = [RewardFunction(reward, runner) for reward in rewards]
    except InputError as error:
        connection.send(error)
        return
    connection.send([function.signature for function in functions])
    if is_concurrent:
        allow_many_files()
        runner.run(_serve_concurrently(connection, functions))
    else:
        _serve_in_turn(connection, functions)


def _serve_in_turn(connection: Connection, functions: list[RewardFunction]) -> None:
    while True:
        reward_index, inputs = connection.recv()
        try:
            outcomes = functions[reward_index](inputs)
        except (Exception, SystemExit):
            outcomes = _failures(inputs)
        connection.send(outcomes)


async def _serve_concurrently(connection: Connection, functions: list[RewardFunction]) -> None:
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, function: RewardFunction, inputs: list[RewardInput]) -> None:
        try:
            outcomes = await function.call_async(inputs)
        except (Exception, SystemExit):
            outcomes = _failures(inputs)
        if calls.pop(number, None):
            connection.send((number, outcomes))

    while True:
        number, reward_index, inputs = await asyncio.to_thread(connection.recv)
        if inputs is not None:
            calls[number] = asyncio.create_task(answer(number, functions[reward_index], inputs))
        elif number in calls:
            calls.pop(number).cancel()
            connection.send((number, None))


def _failures(inputs: list[RewardInput]) -> list[Outcome]:
    return [Outcome(failure=traceback.format_exc())] * len(inputs)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), is_concurrent="--concurrent" in sys.argv)
