"""The OpenAI-compatible front end."""

from typing import Any, Literal

from pydantic import Field

from disagg_api.spec.base import MAX_TOKENS, Duration, Section


class Router(Section):
    """The OpenAI-compatible front end."""

    replicas: int = Field(1, ge=1, le=100)
    """Router pods."""
    fallback: Literal["local", "never"] = "local"
    """With no prefill worker alive, decode computes prompts itself (`local`) or requests wait."""
    placement: Literal["cacheAndLoad", "roundRobin"] = "cacheAndLoad"
    """How workers are chosen: by the prefix that they have cached and their load, or in turn."""
    local_prefill_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    """Decode computes this many uncached prompt tokens, or fewer, by itself."""
    max_queue: int = Field(256, ge=0, le=1 << 20)
    """Choices (`n` for each prompt) that may wait in each router. Further requests get 429."""
    queue_timeout: Duration = "120s"
    """How long a request waits for a worker, at first and again after losing one."""
    any_model: bool = False
    """Answer a request whatever its `model` is. Otherwise only the served name gets no 404."""
    max_body_bytes: int = Field(8 << 20, ge=1024, le=1 << 28)
    """The largest request body."""
    chat_template: str | None = Field(None, min_length=1, max_length=1 << 17)
    """A Jinja chat template to use in place of the model's."""
    tool_format: Literal[
        "auto", "deepseek", "dsml", "hermes", "kimi", "llama", "mistral", "qwenXml"
    ] = "auto"
    """How the model writes tool calls. `auto` tells from the chat template."""
    reasoning: Literal["auto", "think", "none"] = "auto"
    """With `think`, what a chat answer has between `<think>` and `</think>` is its
    `reasoning_content`. `auto` is that if the chat template has the closing tag."""
    request_log: Literal["none", "figures", "withPrompts"] = "figures"
    """A line of JSON for each request. `withPrompts` adds the start of its first prompt's text."""
    drain_timeout: Duration = "60s"
    """After SIGTERM, how long the router goes on with its requests before it fails them."""
    template: dict[str, Any] = {}
    """A pod template, merged over the one that the operator makes. Its container is `router`."""
