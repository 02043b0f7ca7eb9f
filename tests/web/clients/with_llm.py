import json

import llm
import pydantic


class Bird(pydantic.BaseModel):
    name: str


def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


model = llm.get_model("gpt-5.4")
loop = model.chain("Weather?", tools=[weather]).text()
bird = json.loads(model.prompt("A bird?", schema=Bird).text())
assert len(llm.get_embedding_model("3-small").embed("a")) == 3
print(json.dumps([loop.strip(), bird["name"], "".join(model.prompt("Count."))]))
