import json
import os
from pathlib import Path

from agents import Agent, Runner, function_tool

served = []


@function_tool
def tea() -> str:
    """Serve tea."""
    served.append("tea")
    return "served"


@function_tool
def mud() -> str:
    """Serve mud."""
    served.append("mud")
    return "served"


episode = json.loads(Path(os.environ["NEMO_RL_MG_EPISODE_FILE"]).read_text())
Runner.run_sync(Agent(name="Waiter", instructions="Serve.", tools=[tea, mud]), episode["row"]["prompt"])
Path(os.environ["NEMO_RL_MG_REWARD_FILE"]).write_text(json.dumps(served == ["tea"]))
