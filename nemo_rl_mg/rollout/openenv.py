"""`environment.name: openenv`: a session of an OpenEnv server, over its WebSocket protocol.

It needs no OpenEnv package, whose pins conflict with ours.
"""

import asyncio
import json
from typing import Any

import aiohttp

from nemo_rl_mg.data.messages import Messages
from nemo_rl_mg.data.tools import Tools
from nemo_rl_mg.rollout.environment import Feedback, Reply

Json = dict[str, Any]

ACT = "act"  # the tool that stands for an action of several fields
RETRY_SECONDS = 0.5


class ServerError(Exception):
    def __init__(self, error: Json) -> None:
        super().__init__(f"The OpenEnv server said {error.get('code')}: {error.get('message')}")
        self.code = error.get("code")


class OpenEnv:
    """The server's schema of an action decides how the policy acts:

    one field of text   its reply is that text
    MCP                 it calls the server's tools. A reply without a call ends the episode.
    any other           likewise, with the one tool `act`, whose arguments are the action
    """

    def __init__(self, url: str, reset_columns: list[str] | None = None, observation_field: str | None = None) -> None:
        """`reset_columns` of the row go to the server's `reset`. By default the policy sees a whole observation."""
        self._url = url.rstrip("/")
        self._reset_columns = reset_columns
        self._observation_field = observation_field
        self._http: aiohttp.ClientSession | None = None
        self._text_field: str | None = None
        self._is_mcp = False
        self.tools: Tools = []

    async def reset(self, row: Json, messages: Messages) -> Messages:
        self._http = aiohttp.ClientSession(raise_for_status=True)
        columns = self._reset_columns
        if columns is None:
            columns = ["seed"] if "seed" in row else []
        result = await self._open_session(self._http, {column: row[column] for column in columns})
        await self._learn_actions(self._http)

        observation = self._text_of(result["observation"])
        if not observation:
            return messages
        if messages[-1]["role"] == "user":  # some templates refuse two in a row
            messages[-1]["content"] += f"\n\n{observation}"
            return messages
        return [*messages, {"role": "user", "content": observation}]

    async def step(self, reply: Reply) -> Feedback:
        actions: list[Json]
        if self._text_field:
            actions = [{self._text_field: reply.content}]
        elif self._is_mcp:
            actions = [{"type": "call_tool", "tool_name": c.name, "arguments": c.arguments} for c in reply.tool_calls]
        else:
            actions = [call.arguments for call in reply.tool_calls]

        role = "user" if self._text_field else "tool"
        messages = []
        reward = 0.0
        for action in actions:
            try:
                result = await self._exchange("step", action)
            except ServerError as error:
                if error.code != "VALIDATION_ERROR":
                    raise
                messages.append({"role": role, "content": "Error: the action does not fit its schema."})
                continue
            reward += float(result.get("reward") or 0)
            if result.get("done"):
                return Feedback(reward=reward)
            messages.append({"role": role, "content": self._text_of(result["observation"])})
        return Feedback(messages, reward)

    async def close(self) -> None:
        """The server ends a session with its connection."""
        if self._http:
            await self._http.close()

    async def _open_session(self, http: aiohttp.ClientSession, arguments: Json) -> Json:
        """A server that is full is asked again, until `environment.timeout_seconds` have passed."""
        while True:
            self._socket = await http.ws_connect(f"{self._url}/ws", max_msg_size=0)
            try:
                return await self._exchange("reset", arguments)
            except ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
            except ConnectionError:  # it may hang up before its reason is read
                pass
            await self._socket.close()
            await asyncio.sleep(RETRY_SECONDS)

    async def _learn_actions(self, http: aiohttp.ClientSession) -> None:
        async with http.get(f"{self._url}/schema") as response:
            schema = (await response.json())["action"]
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._is_mcp = "tool_name" in fields and "arguments" in fields
        if self._is_mcp:
            listed = (await self._exchange("step", {"type": "list_tools"}))["observation"]["tools"]
            self.tools = [_tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed]
        elif [field.get("type") for field in fields.values()] == ["string"]:
            (self._text_field,) = fields
        else:
            self.tools = [_tool(ACT, schema.get("description", "Take an action."), schema | {"properties": fields})]

    async def _exchange(self, kind: str, data: Json) -> Json:
        await self._socket.send_json({"type": kind, "data": data})
        frame = await self._socket.receive()
        if frame.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError("The OpenEnv server closed the session.")
        message = frame.json()
        if message["type"] == "error":
            raise ServerError(message["data"])
        result: Json = message["data"]
        return result

    def _text_of(self, observation: Json) -> str:
        """Its metadata is not for the policy."""
        shown: object
        if self._observation_field:
            shown = observation[self._observation_field]
        else:
            fields = {name: value for name, value in observation.items() if name != "metadata" and value is not None}
            if not fields:
                return ""
            shown = next(iter(fields.values())) if len(fields) == 1 else fields
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _tool(name: str, description: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
