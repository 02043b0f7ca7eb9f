import json

import pydantic
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI, OpenAIEmbeddings


class Bird(pydantic.BaseModel):
    name: str


def weather(city: str) -> str:
    """Today's weather."""
    return f"Sunny in {city}"


def three_answers(model):
    loop = create_agent(model, [weather]).invoke({"messages": "Weather?"})["messages"][-1].text
    bird = model.with_structured_output(Bird).invoke("A bird?")
    return [loop, bird.name, "".join(chunk.text for chunk in model.stream("Count."))]


answers = three_answers(ChatOpenAI(model="gpt-5.4"))
assert three_answers(ChatOpenAI(model="gpt-5.4", use_responses_api=True)) == answers
# By default it would download a tokenizer.
vectors = OpenAIEmbeddings(model="text-embedding-3-small", check_embedding_ctx_length=False).embed_documents(["a", "b"])
assert [len(vector) for vector in vectors] == [3, 3]
print(json.dumps(answers))
