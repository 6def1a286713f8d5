"""It continues, forks, edits and summarises its history, has two sub-agents at once, and logs each call itself."""

import asyncio
import json
import os
import time
from pathlib import Path

import openai


async def run(row, messages, base_url, api_key, model, logs):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    calls = []

    async def ask(history, text, **options):
        history = [*history, {"role": "user", "content": text}]
        reply = await client.chat.completions.create(
            model=model, messages=history, extra_body={"return_token_ids": True}, **options
        )
        calls.append([reply.prompt_token_ids, reply.choices[0].token_ids])
        return [*history, {"role": "assistant", "content": reply.choices[0].message.content}]

    first = await ask(messages, "Go")
    second = await ask(first, "More", stop=list("aeiou0123456789"))
    third = await ask(second, "And?", max_tokens=3)
    await ask(first, "Else?")
    await ask([*first[:-1], {"role": "assistant", "content": "cut"}, *third[len(first) :]], "So?")
    await asyncio.gather(ask([], f"Sum up {first[-1]['content']}"), ask([], "Help"))

    reward = sum(token % 2 for _, reply in calls for token in reply) / 10
    log = {"prompt": row["prompt"], "reward": reward, "calls": calls}
    Path(logs, f"{time.time_ns()}-{os.getpid()}.json").write_text(json.dumps(log))
    return reward
