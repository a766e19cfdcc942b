"""The OpenAI-compatible front end."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from disagg_api.spec.base import MAX_TOKENS, Duration, Section
from disagg_api.spec.role import RoleName

MAX_TEMPLATE_CHARS = 1 << 17

Origin: TypeAlias = Annotated[str, Field(max_length=300, pattern=r"^(\*|[-+.a-z]+://[^/\s*]+)$")]
HostName: TypeAlias = Annotated[
    str, Field(max_length=253, pattern=r"^(\*|(\*\.)?[-._a-zA-Z0-9]+)$")
]


class SamplingDefaults(Section):
    """For requests that leave these out. Each wins over the model's generation_config.json."""

    use_generation_config: bool = True
    """Take the defaults that are not given here from the model's generation_config.json."""
    temperature: float | None = Field(None, ge=0, le=100)
    """0 is greedy."""
    top_p: float | None = Field(None, ge=0, le=1)
    """1 is no limit."""
    top_k: int | None = Field(None, ge=-1, le=MAX_TOKENS)
    """0 or -1 is no limit."""
    min_p: float | None = Field(None, ge=0, le=1)
    """0 is no limit."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """0 is none."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """0 is none."""
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    """1 is none."""


class Router(Section):
    """The OpenAI-compatible front end."""

    replicas: int = Field(1, ge=1, le=100)
    """Router pods."""
    split: Literal["auto", "always"] = "auto"
    """`auto` chooses for each request between a hand-off and none, by costs that it learns, and
    gives a worker of either role the other's work. `always` keeps the roles, as do
    `fallback: never` and `placement: roundRobin`."""
    fallback: Literal["local", "never"] = "local"
    """With no prefill worker alive, decode computes prompts itself (`local`) or requests wait."""
    placement: Literal["cacheAndLoad", "roundRobin"] = "cacheAndLoad"
    """How workers are chosen: by the prefix that they have cached and their load, or in turn."""
    local_prefill_tokens: int = Field(0, ge=0, le=MAX_TOKENS)
    """Decode computes this many uncached prompt tokens, or fewer, by itself."""
    max_queue: int = Field(256, ge=0, le=1 << 20)
    """Choices (`n` for each prompt) that may wait in each router. Further requests get 429, unless
    they are within their fair share."""
    queue_timeout: Duration = "120s"
    """How long a request waits for its prompt to be begun, here and on the workers, and again after
    losing a worker."""
    on_demand: list[RoleName] = Field([], max_length=2)
    """Roles that KEDA or the like takes to 0 workers, and starts again for a held request. A role
    whose `autoscaling` has `minReplicas: 0` is on demand anyway."""
    wake_timeout: Duration = "30m"
    """How long a request is held for workers on demand to start, if that is over `queueTimeout`."""
    pause_timeout: Duration = "30m"
    """How long a begun request may stay paused to make room for others."""
    any_model: bool = False
    """Answer a request whatever its `model` is. Otherwise only the served name gets no 404."""
    max_body_bytes: int = Field(8 << 20, ge=1024, le=1 << 28)
    """The largest request body."""
    chat_template: str | None = Field(None, min_length=1, max_length=MAX_TEMPLATE_CHARS)
    """A Jinja chat template to use in place of the model's, or the path of a file with one. On a
    cluster, the path is in the router's pod."""
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=64)
    """Variables for the chat template, such as `enable_thinking: false`. A request's own win."""
    sampling: SamplingDefaults = SamplingDefaults.model_validate({})
    allowed_origins: list[Origin] = Field([], max_length=64)
    """The web pages that may call the API (CORS), such as `https://chat.example.com`, or `*`."""
    allowed_hosts: list[HostName] = Field([], max_length=64)
    """Names that may be in a request's Host, such as `llm.example.com`, `*.example.com` or `*`.
    Addresses and private names, such as `localhost`, always may."""
    tool_format: Literal[
        "auto",
        "deepseek",
        "dsml",
        "glm",
        "harmony",
        "hermes",
        "kimi",
        "llama",
        "minimax",
        "mistral",
        "qwenXml",
    ] = "auto"
    """How the model writes tool calls. `auto` tells from the chat template."""
    reasoning: Literal["auto", "think", "none"] = "auto"
    """With `think`, what a chat answer has between `<think>` and `</think>` is its
    `reasoning_content`. `auto` is that if the chat template has the closing tag, or Mistral's
    `[/THINK]`. The `harmony` format has a channel for reasoning, whatever this says."""
    request_log: Literal["none", "figures", "withPrompts"] = "figures"
    """A line of JSON for each request. `withPrompts` adds the start of its first prompt's text."""
    vllm_metrics: bool = False
    """Also serve metrics under vLLM's names, for dashboards and autoscalers written for vLLM."""
    drain_timeout: Duration = "60s"
    """After SIGTERM, how long the router goes on with its requests before it fails them. On a
    cluster, how long it still takes new ones."""
    max_drain_timeout: Duration = "1h"
    """On a cluster, how long after SIGTERM the router stays for the requests that it has."""
    template: dict[str, Any] = {}
    """A pod template, merged over the one that the operator makes. Its container is `router`."""

    @property
    def chooses_split(self) -> bool:
        return (self.split, self.fallback, self.placement) == ("auto", "local", "cacheAndLoad")
