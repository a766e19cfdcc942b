"""A tool loop in each agent library, as its own manual would write it.

`python loops.py NAME MODEL` prints the tool's calls and the final answer. It runs in the libraries'
own environment, and they find the server through their usual variables.
"""

import asyncio
import json
import sys

QUESTION = "What is the weather in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
DESCRIPTION = "Get the current weather in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": DESCRIPTION, "parameters": SCHEMA}
MAX_TURNS = 4
cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return f"It is 17 degrees and foggy in {city}."


def _chat_loop(create, model):
    messages, tools = [*ASKED], [{"type": "function", "function": FUNCTION}]
    for _ in range(MAX_TURNS):
        message = create(model=model, messages=messages, tools=tools).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def openai_chat(model):
    import openai

    return _chat_loop(openai.OpenAI().chat.completions.create, model)


def openai_responses(model):
    import openai

    client, items, tools = openai.OpenAI(), [*ASKED], [{"type": "function", **FUNCTION}]
    for _ in range(MAX_TURNS):
        response = client.responses.create(model=model, input=items, tools=tools)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = get_weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return None


def anthropic_tool_runner(model):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=model, max_tokens=1024, messages=ASKED, tools=[anthropic.beta_tool(get_weather)]
    )
    return runner.until_done().content[0].text


def _agent(model):
    from agents import Agent, function_tool

    return Agent(name="Assistant", model=f"openai/{model}", tools=[function_tool(get_weather)])


def openai_agents(model):
    from agents import Runner

    return Runner.run_sync(_agent(model), QUESTION).final_output


def openai_agents_streamed(model):
    from agents import Runner

    async def run():
        result = Runner.run_streamed(_agent(model), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


def _langchain(model):
    from langchain.agents import create_agent

    return create_agent(model, [get_weather]).invoke({"messages": ASKED})["messages"][-1].text


def langchain_openai(model):
    return _langchain(f"openai:{model}")


def langchain_anthropic(model):
    return _langchain(f"anthropic:{model}")


def litellm_openai(model):
    import litellm

    return _chat_loop(litellm.completion, f"openai/{model}")


def litellm_anthropic(model):
    import litellm

    return _chat_loop(litellm.completion, f"anthropic/{model}")


def _pydantic_ai(model):
    from pydantic_ai import Agent

    return Agent(model, tools=[get_weather]).run_sync(QUESTION).output


def pydantic_ai_openai(model):
    return _pydantic_ai(f"openai:{model}")


def pydantic_ai_anthropic(model):
    return _pydantic_ai(f"anthropic:{model}")


LOOPS = {
    loop.__name__: loop
    for loop in (
        openai_chat,
        openai_responses,
        anthropic_tool_runner,
        openai_agents,
        openai_agents_streamed,
        langchain_openai,
        langchain_anthropic,
        litellm_openai,
        litellm_anthropic,
        pydantic_ai_openai,
        pydantic_ai_anthropic,
    )
}

if __name__ == "__main__":
    name, served = sys.argv[1:]
    answer = LOOPS[name](served)
    print(json.dumps({"cities": cities, "answer": answer}))
