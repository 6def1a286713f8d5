"""A process that calls the reward functions. Pickles come in on one socket, and each gets one back."""

import asyncio
import sys
import traceback
from multiprocessing.connection import Connection

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.processes import die_with_parent
from nemo_rl_mg.rewards.calling import Function, Outcome


def main(connection: Connection) -> None:
    die_with_parent()
    runner = asyncio.Runner()
    try:
        functions = [Function(reward, runner) for reward in connection.recv()]
    except InputError as error:
        connection.send(error)
        return
    connection.send([function.takes_lists for function in functions])
    while True:
        index, cases = connection.recv()
        try:
            connection.send(functions[index](cases))
        except (Exception, SystemExit):
            connection.send([Outcome(failure=traceback.format_exc())] * len(cases))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
