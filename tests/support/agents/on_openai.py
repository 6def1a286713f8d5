import json

import openai

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("tea", "mud")]


def run(messages, base_url, api_key, model):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    served = []
    for _ in range(3):
        reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS, temperature=0)
        message = reply.choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            served.append(call.function.name)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps("served")})
    return served == ["tea"]
