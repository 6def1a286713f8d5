"""Against OpenEnv's own server, in an environment of its own."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.chats import published_chat
from tests.support.scripted import scene

pytestmark = pytest.mark.slow

SERVER = """
import sys
import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Said(Action):
    message: str

class Guess(Action):
    number: int

class Hint(Observation):
    text: str

class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None):
        self.secret = seed
        return Hint(text="Guess it.", metadata={"secret": seed})

    def step(self, action):
        is_right = int(getattr(action, "number", None) or action.message) == self.secret
        return Hint(text="Higher.", done=is_right, reward=1 if is_right else -0.25)

class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("guessing")

        @server.tool
        def guess(number: int) -> str:
            "Guess it."
            return "Higher."

        super().__init__(server)

    def reset(self, **options):
        return Observation()

    def _step_impl(self, action, **options):
        raise ValueError(action)

app = FastAPI()
app.mount("/text", create_app(Guessing, Said, Hint, max_concurrent_envs=2))
app.mount("/fields", create_app(Guessing, Guess, Hint, max_concurrent_envs=2))
app.mount("/mcp", create_app(Tools, CallToolAction, CallToolObservation, max_concurrent_envs=2))
uvicorn.run(app, fd=int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openenv")
    python = folder / "bin/python"
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "openenv==0.10.0"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        environment = {"PATH": os.defpath, "GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        command = [python, "-c", SERVER, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment) as server:
            port = listener.getsockname()[1]
            listener.close()  # or a server that has died would be waited for
            yield f"http://127.0.0.1:{port}"
            server.kill()


def call(name, number):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"number": {number}}}}}</tool_call>'


@pytest.mark.parametrize(
    ("kind", "replies", "heard", "reward"),
    [
        ("text", ["<think>Hm.</think>1", "2"], ["Play.\n\nGuess it.", "Higher."], 0.75),
        ("fields", [call("act", '"x"'), call("act", 1), call("act", 2)], ["Guess it.", "Error", "Higher."], 0.75),
        ("mcp", [call("guess", 1), "I give up."], ["Play.", "Higher."], 0),
    ],
)
def test_each_kind_of_action_is_played_by_more_episodes_than_the_server_holds(
    url, tmp_path, kind, replies, heard, reward
):
    published_chat(tmp_path, "qwen3")

    def script(context, request):
        return replies[context.count("<|im_start|>assistant") - 1]

    overrides = ("environment.name=openenv", f"environment.options.url={url}/{kind}", "reward=null")
    with scene(tmp_path, [{"prompt": "Play.", "seed": 2}], script, *overrides) as made:
        samples = made.roll_out()
    assert [(sample.failure, sample.reward, sample.finished) for sample in samples] == [(None, reward, True)] * 8
    messages = [message["content"] for message in samples[0].branches[0].messages[::2]]
    assert all(words in message for words, message in zip(heard, messages, strict=True))
    assert "secret" not in made.chat.decode(samples[0].branches[0].tokens)
