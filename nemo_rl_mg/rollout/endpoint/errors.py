"""Refusals, in the form that each API's own clients understand."""

from typing import Any

ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        """`code` and `param` are OpenAI's."""
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status == 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class ContextFull(ApiError):
    """Agents look for these very words, to know when to shorten their history."""

    def __init__(self, tokens: int, most: int) -> None:
        message = f"This model's maximum context length is {most} tokens. The messages have at least {tokens}."
        super().__init__(message, code="context_length_exceeded", param="messages")
        self._anthropic_message = f"prompt is too long: {tokens} tokens > {most - 1} maximum"

    def for_anthropic(self) -> dict[str, Any]:
        return ApiError(self._anthropic_message).for_anthropic()


def unsupported(name: str, value: object) -> ApiError:
    message = f"{name} can't be {value!r:.100} for a policy that is being trained."
    return ApiError(message, code="unsupported_parameter", param=name)
