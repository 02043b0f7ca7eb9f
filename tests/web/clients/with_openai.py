import json

import openai
import pydantic


class Bird(pydantic.BaseModel):
    name: str


class Weather(pydantic.BaseModel):
    city: str


client, model = openai.OpenAI(), "gpt-5.4"
tools = [openai.pydantic_function_tool(Weather, name="weather")]
first = client.responses.parse(model=model, input="Weather?", tools=tools)
(call,) = (item for item in first.output if item.type == "function_call")
output = {"type": "function_call_output", "call_id": call.call_id, "output": f"Sunny in {call.parsed_arguments.city}"}
loop = client.responses.parse(model=model, input=[output], previous_response_id=first.id, tools=tools).output_text
bird = client.responses.parse(model=model, input="A bird?", text_format=Bird).output_parsed
with client.responses.stream(model=model, input="Count.") as stream:
    pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
print(json.dumps([loop, bird.name, "".join(pieces)]))
