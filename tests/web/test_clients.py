"""Other people's packages, unchanged and with their defaults. A script in `clients/` gets only a URL and a key."""

import json
from pathlib import Path

import pytest

from tests.fake_provider.server import Say, calling
from tests.support.site import served

NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


def respond(seen):
    offered = json.dumps(seen.body.get("tools", ()))
    if seen.turns[-1][0] == "tool":
        return Say(f"It says: {seen.results[0]}")
    if seen.prompt == "Weather?":
        return calling(("weather", {"city": "Oslo"}), thinking="I need the tool.")
    if seen.prompt == "A bird?":
        return calling(("final_result", {"name": "Wren"})) if "final_result" in offered else Say('{"name": "Wren"}')
    return Say("One, two, three.", thinking="Easy.")


@pytest.mark.parametrize(
    ("client", "provider"),
    [
        ("openai", "gemini"),
        ("agents", "anthropic"),
        ("pydantic_ai", "responses"),
        ("langchain", "openai"),
        ("llm", "anthropic"),
    ],
)
def test_a_tool_loop_structured_output_and_a_stream(project, fake_provider, client, provider):
    vectors = project.model("vectors", api="embeddings", model="text-embedding-3-small")
    project.configure({"large": project.model("large", provider, groups=["gpt-5.4"]), "vectors": vectors})
    fake_provider.respond = respond
    site, _ = served(project)
    settings = {"OPENAI_BASE_URL": f"{site.url}/v1", "OPENAI_API_KEY": "any", "LLM_USER_PATH": str(project.folder)}
    script = project.python(
        "-P", str(Path(__file__).with_name("clients") / f"with_{client}.py"), **settings, **NO_TELEMETRY
    )
    assert script.finish().json == ["It says: Sunny in Oslo", "Wren", "One, two, three."]
