"""Between its two calls it starts a daemon, and waits for as long as a file is there."""

import os
import subprocess
import time
from pathlib import Path

import openai


def run(messages, base_url, api_key, model, gate):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
    subprocess.run("setsid sleep 600 >/dev/null 2>&1 &", shell=True, check=True)
    if Path(gate).exists():
        Path(f"{gate}.{os.getpid()}").touch()
    while Path(gate).exists():
        time.sleep(0.1)
    messages += [reply, {"role": "user", "content": "More"}]
    reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
    return sum(map(str.isdigit, reply.content)) + len(set(reply.content)) / 100
