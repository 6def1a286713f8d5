"""A process that calls the reward functions. Each message on its socket gets one reply.

The first is the list of rewards. The reply is whether each function takes lists, or an `InputError`.
Each later one is a reward's index and some inputs. The reply is an outcome for each input.
"""

import asyncio
import sys
import traceback
from multiprocessing.connection import Connection

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.processes import die_with_parent
from nemo_rl_mg.rewards.calling import Outcome, RewardFunction


def main(connection: Connection) -> None:
    die_with_parent()
    runner = asyncio.Runner()  # one event loop for all calls, since an async function may keep a client
    rewards = connection.recv()
    try:
        functions = [RewardFunction(reward, runner) for reward in rewards]
    except InputError as error:
        connection.send(error)
        return
    connection.send([function.takes_lists for function in functions])
    while True:
        reward_index, inputs = connection.recv()
        try:
            outcomes = functions[reward_index](inputs)
        except (Exception, SystemExit):
            outcomes = [Outcome(failure=traceback.format_exc())] * len(inputs)
        connection.send(outcomes)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
