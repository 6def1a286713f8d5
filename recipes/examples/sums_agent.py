"""An agent on OpenAI's own client. Nothing in it knows of training."""

import re

from openai import OpenAI


def run(row, messages, base_url, api_key, model):
    """Asks for a sum, and gives one more try for a quarter of the reward."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    for reward in (1.0, 0.25):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        numbers = re.findall(r"\d+", reply.content or "")
        if numbers[-1:] == [row["answer"]]:
            return reward
        messages += [reply, {"role": "user", "content": "No. Give only the number."}]
    return 0.0
