"""A process that imports the agents once, and then forks a keeper for each episode. `launcher` is the other end.

On its socket it gets the functions' names and options, and replies None or an `InputError`. Each later message is one
byte, with an episode's socket attached.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback

from nemo_rl_mg.errors import InputError
from nemo_rl_mg.rollout.agents.keeper import keep
from nemo_rl_mg.rollout.agents.program import AgentFunction, load_function

# These clients import most of themselves at first use, which would be again in every episode.
LAZY_IMPORTS = {
    "openai": ("openai.resources.chat", "openai.resources.responses"),
    "anthropic": ("anthropic.resources.messages",),
}


def main(control: socket.socket) -> None:
    with control.makefile("rb") as stream:
        agents = pickle.load(stream)
    try:
        functions = {name: load_function(name, options) for name, options in agents}
    except InputError as error:
        control.sendall(pickle.dumps(error))
        return
    for client in LAZY_IMPORTS.keys() & sys.modules.keys():
        for module in LAZY_IMPORTS[client]:
            importlib.import_module(module)
    gc.freeze()  # a collection would touch every page, and each fork would then need its own copy
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the keepers
    control.sendall(pickle.dumps(None))

    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:  # the launcher has gone
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.close()
                _be_a_keeper(connection, functions)


def _be_a_keeper(connection: socket.socket, functions: dict[str, AgentFunction]) -> None:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        keep(connection, functions)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # without waiting for any thread that an agent's import has started
