import asyncio
import json

import pydantic
from pydantic_ai import Agent


class Bird(pydantic.BaseModel):
    name: str


def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


async def main():
    model = "openai:gpt-5.4"
    loop = await Agent(model, instructions="Be brief.", tools=[weather]).run("Weather?")
    bird = await Agent(model, output_type=Bird).run("A bird?")
    async with Agent(model).run_stream("Count.", message_history=loop.all_messages()) as stream:
        pieces = [piece async for piece in stream.stream_text(delta=True)]
    print(json.dumps([loop.output, bird.output.name, "".join(pieces)]))


asyncio.run(main())
