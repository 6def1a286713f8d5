import anthropic

TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("tea", "mud")]


async def run(messages, base_url, api_key, model):
    client = anthropic.AsyncAnthropic(base_url=base_url, api_key=api_key)
    served = []
    for _ in range(3):
        async with client.messages.stream(model=model, max_tokens=4096, messages=messages, tools=TOOLS) as stream:
            reply = await stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            break
        served += [call.name for call in calls]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "served"} for call in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return served == ["tea"]
