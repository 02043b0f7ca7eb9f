import asyncio
import json

import pydantic
from agents import Agent, Runner, function_tool


class Bird(pydantic.BaseModel):
    name: str


@function_tool
def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


async def main():
    agent = Agent(name="helper", instructions="Be brief.", model="gpt-5.4")
    loop = await Runner.run(agent.clone(tools=[weather]), "Weather?")
    streamed_loop = Runner.run_streamed(agent.clone(tools=[weather]), "Weather?")
    assert [event async for event in streamed_loop.stream_events()]
    assert streamed_loop.final_output == loop.final_output
    bird = await Runner.run(agent.clone(output_type=Bird), "A bird?")
    events = [e.data async for e in Runner.run_streamed(agent, "Count.").stream_events() if hasattr(e, "data")]
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    print(json.dumps([loop.final_output, bird.final_output.name, "".join(pieces)]))


asyncio.run(main())
