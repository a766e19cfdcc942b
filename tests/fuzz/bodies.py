"""Valid bodies that between them use every route, and every field of completions and chats."""

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "minimum": 0, "maximum": 9, "multipleOf": 3},
        "b": {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": 2},
    },
    "required": ["a"],
    "additionalProperties": False,
    "$defs": {"a": {"anyOf": [{"enum": ["x", 1]}, {"type": "string", "pattern": "^a+$"}]}},
}
KEYWORDS = ["allOf", "oneOf", "not", "const", "format", "minLength", "prefixItems", "x-guidance"]
GRAMMARS = ['start: "a" B+\nB: /[0-9]/', 'root ::= "a" [0-9]{1,3}']
FUNCTION = {"name": "f", "description": "d", "strict": True, "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 3}'}}
QUESTION = [{"role": "user", "content": "Hi"}]

# Any of these go together.
GENERATING = [
    {"model": "m", "user": "u", "priority": -3, "cache_salt": "tenant"},
    {"n": 2, "seed": 7, "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1},
    {"presence_penalty": 0.5, "frequency_penalty": -0.5, "repetition_penalty": 1.2},
    {"logit_bias": {"70": 5.0, "71": -100.0}},
    {"prompt_logprobs": 2, "truncate_prompt_tokens": 20, "add_special_tokens": True},
    {"stop": ["a", "é"], "stop_token_ids": [70], "include_stop_str_in_output": True},
    {"return_token_ids": True, "return_stats": True, "skip_special_tokens": False},
    {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"max_completion_tokens": 4, "return_tokens_as_token_ids": True},
    {"bad_words": ["ab", "c"]},
]
# At most one of these.
ENDINGS = [
    {"min_tokens": 2, "ignore_eos": True},
    {"allowed_token_ids": [70, 71]},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
    {"response_format": {"type": "ebnf", "ebnf": GRAMMARS[1]}},
    {"structured_outputs": {"grammar": GRAMMARS[0]}},
    {"structured_outputs": {"json": '{"type": "number", "minimum": 0.5}'}},
    {"guided_json": SCHEMA},
    {"guided_regex": "[a-c]{2}(x|é)+"},
    {"guided_grammar": GRAMMARS[0]},
    {"guided_choice": ["yes", "no"]},
]
CHATS = [
    {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": QUESTION, "documents": [{"text": "t"}], "reasoning_effort": "low"},
    {"messages": QUESTION, "include_reasoning": False},
    {"messages": QUESTION, "tools": TOOLS, "add_generation_prompt": False},
    {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief"}], "name": "n"},
            {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "r"},
            {"role": "tool", "content": "3", "tool_call_id": "1"},
            {"role": "assistant", "content": "It is"},
        ],
        "continue_final_message": True,
    },
]
CHAT_ONLY = [
    {"logprobs": True, "top_logprobs": 2},
    {"enable_thinking": True, "thinking_token_budget": 2},
    {"metadata": {"k": "v"}, "prompt_cache_key": "p", "safety_identifier": "s"},
]
CALLS = [
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
]
PROMPTS = ["Once upon a time, in a land far away", ["a", "b"], [70, 71], [[70], [71, 72]]]
RESPONSES = [
    {"instructions": "Be brief", "reasoning": {"effort": "low"}, "include": [], "stream": True},
    {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
    {"tools": [{"type": "function", **FUNCTION}], "tool_choice": {"type": "function", "name": "f"}},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
    {"type": "function_call", "call_id": "1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "1", "output": "3"},
]
MESSAGES = [
    {"system": [{"type": "text", "text": "Be brief"}], "stop_sequences": ["a"], "stream": True},
    {"thinking": {"type": "enabled", "budget_tokens": 2}, "metadata": {"user_id": "u"}},
    {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
    {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
]
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 3}}
TURNS = [
    *QUESTION,
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "r"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "3"}]},
]


def _some(rng, parts):
    return {name: value for part in parts if rng.random() < 0.3 for name, value in part.items()}


def valid_request(rng):
    """A route and a body."""
    roll, common = rng.random(), {"max_tokens": 4} | _some(rng, GENERATING)
    ending = rng.choice([{}, rng.choice(ENDINGS)])
    if roll < 0.15:
        path = rng.choice(["/v1/responses"] * 4 + ["/v1/responses/input_tokens"])
        return path, {"input": ITEMS, "max_output_tokens": 4} | _some(rng, RESPONSES)
    if roll < 0.3:
        path = rng.choice(["/v1/messages"] * 4 + ["/v1/messages/count_tokens"])
        return path, {"messages": TURNS, "max_tokens": 4} | _some(rng, MESSAGES)
    if roll < 0.55:
        scoring = _some(rng, [{"echo": True}, {"logprobs": 2}])
        return "/v1/completions", {"prompt": rng.choice(PROMPTS)} | common | ending | scoring
    if roll < 0.85:
        chat = rng.choice(CHATS) | _some(rng, CHAT_ONLY)
        return "/v1/chat/completions", chat | common | (
            rng.choice([{}, *CALLS]) if "tools" in chat else ending
        )
    if roll < 0.95:
        text = rng.choice([{"prompt": "Hello", "add_special_tokens": False}, *CHATS])
        return "/tokenize", text | {"return_token_strs": True}
    return "/detokenize", {"model": "m", "tokens": [70, 200]}
