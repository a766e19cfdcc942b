"""One conversation in each dialect, through its own SDK, which validates every reply and event.

The SDK's own objects go back in as history, as they do in an agent.
"""

import contextlib
import json
from typing import NamedTuple

import anthropic
import openai

MODES = ("auto", "none")


class Reply(NamedTuple):
    reasoning: str
    text: str
    # Each a name and its arguments. Those that the dialect marks as unfinished are left out.
    calls: list
    is_cut_off: bool
    # The prompt's tokens, those of them that were cached, the output's, and those of reasoning.
    usage: tuple


class Dialect:
    def __init__(self, client, model, question, system, functions):
        self.client, self.model, self.system, self.functions = client, model, system, functions
        self.history = [{"role": "user", "content": question}]
        # Of the latest reply: its SDK object, and the pieces of arguments as they were streamed.
        self.last, self.pieces = None, []

    async def reply(self, *, stream=False, choice="auto", limit=200, **extra):
        """`choice` is `auto`, `none`, or the name of the tool to call."""
        self.pieces = []
        return await self._reply(stream, choice, limit, extra)


class ChatCompletions(Dialect):
    async def _reply(self, stream, choice, limit, extra):
        api = self.client.chat.completions
        named = {"type": "function", "function": {"name": choice}}
        request = {
            "model": self.model,
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": each} for each in self.functions],
            "tool_choice": choice if choice in MODES else named,
            "max_completion_tokens": limit,
            "extra_body": extra,
        }
        if stream:
            async with api.stream(**request, stream_options={"include_usage": True}) as events:
                async for event in events:
                    if event.type == "tool_calls.function.arguments.delta":
                        self.pieces += filter(None, [event.arguments_delta])
            self.last = events.current_completion_snapshot
        else:
            self.last = await api.create(**request)
        (answer,), usage = self.last.choices, self.last.usage
        self.history.append(message := answer.message)
        calls = []
        for call in message.tool_calls or ():
            with contextlib.suppress(json.JSONDecodeError):
                calls.append((call.function.name, json.loads(call.function.arguments)))
        counts = (
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            usage.completion_tokens_details.reasoning_tokens,
        )
        reasoning = getattr(message, "reasoning_content", "")
        is_cut_off = answer.finish_reason == "length"
        assert is_cut_off or answer.finish_reason == ("tool_calls" if calls else "stop")
        return Reply(reasoning, message.content or "", calls, is_cut_off, counts)

    def give(self, result):
        for call in self.last.choices[0].message.tool_calls:
            self.history.append({"role": "tool", "tool_call_id": call.id, "content": result})


class Responses(Dialect):
    async def _reply(self, stream, choice, limit, extra):
        request = {
            "model": self.model,
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", **each} for each in self.functions],
            "tool_choice": choice if choice in MODES else {"type": "function", "name": choice},
            "max_output_tokens": limit,
            "extra_body": extra,
        }
        api = self.client.responses
        self.last = await (self._read(api.stream(**request)) if stream else api.create(**request))
        output, usage = self.last.output, self.last.usage
        self.history += output
        thoughts = [
            part.text for item in output if item.type == "reasoning" for part in item.content
        ]
        calls = [
            (item.name, json.loads(item.arguments))
            for item in output
            if item.type == "function_call" and item.status == "completed"
        ]
        counts = (
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
            usage.output_tokens_details.reasoning_tokens,
        )
        is_cut_off = {"completed": False, "incomplete": True}[self.last.status]
        return Reply("".join(thoughts), self.last.output_text, calls, is_cut_off, counts)

    async def _read(self, opening):
        events, written = [], {}
        async with opening as stream:
            async for event in stream:
                events.append(event)
                if event.type.endswith(".delta"):
                    written[event.item_id] = written.get(event.item_id, "") + event.delta
                if event.type == "response.function_call_arguments.delta":
                    self.pieces.append(event.delta)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        for item in response.output:
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            assert written.get(item.id, "") == whole
        return response

    def give(self, result):
        for item in self.last.output:
            if item.type == "function_call":
                answer = {"type": "function_call_output", "call_id": item.call_id, "output": result}
                self.history.append(answer)


class Messages(Dialect):
    async def _reply(self, stream, choice, limit, extra):
        tools = [dict(each) for each in self.functions]
        for tool in tools:
            tool["input_schema"] = tool.pop("parameters")
        request = {
            "model": self.model,
            "system": self.system,
            "messages": self.history,
            "tools": tools,
            "tool_choice": {"type": choice}
            if choice in MODES
            else {"type": "tool", "name": choice},
            "max_tokens": limit,
            "extra_body": extra,
        }
        written = {}
        if stream:
            async with self.client.messages.stream(**request) as events:
                async for event in events:
                    if event.type == "content_block_delta" and "json" in event.delta.type:
                        written.setdefault(event.index, []).append(event.delta.partial_json)
                    if event.type == "input_json":
                        self.pieces.append(event.partial_json)
                self.last = await events.get_final_message()
        else:
            self.last = await self.client.messages.create(**request)
        blocks, usage = self.last.content, self.last.usage
        self.history.append({"role": "assistant", "content": blocks})
        calls = []
        for index, block in enumerate(blocks):
            with contextlib.suppress(json.JSONDecodeError):
                if block.type == "tool_use":
                    whole = json.loads("".join(written.get(index, ()))) if stream else block.input
                    assert block.input == whole
                    calls.append((block.name, whole))
        is_cut_off = self.last.stop_reason == "max_tokens"
        assert is_cut_off or self.last.stop_reason == ("tool_use" if calls else "end_turn")
        counts = (
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.thinking_tokens,
        )
        return Reply(
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            calls,
            is_cut_off,
            counts,
        )

    def give(self, result):
        calls = [block for block in self.last.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": result} for c in calls]
        self.history.append({"role": "user", "content": results})


class Clients(NamedTuple):
    openai: openai.AsyncOpenAI
    anthropic: anthropic.AsyncAnthropic

    def conversations(self, model, question, functions, system="Be brief."):
        kinds = {ChatCompletions: self.openai, Responses: self.openai, Messages: self.anthropic}
        return [kind(sdk, model, question, system, functions) for kind, sdk in kinds.items()]


@contextlib.asynccontextmanager
async def strict_clients(url, key="unused"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as first,
        anthropic.AsyncAnthropic(base_url=url, **options) as second,
    ):
        yield Clients(first, second)
