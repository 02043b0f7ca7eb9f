from dataclasses import replace

import anthropic
import openai
import pytest
from google import genai

from tests.fake_provider.server import KEY, Raw, Say, echo
from tests.support.values import WEATHER

PROVIDERS = pytest.mark.parametrize("provider", ["openai", "responses", "anthropic", "gemini"])
REPLY = Say("Grüße aus 東京", calls=[("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})], thinking="Hm")


@PROVIDERS
@pytest.mark.parametrize("say", [REPLY, Say("So far", "length"), Say(None, "refused")], ids=["tools", "cut", "refused"])
def test_a_stream_gives_the_reply_that_a_plain_call_gives(connect, fake_provider, provider, say):
    fake_provider.respond, call, pieces = lambda seen: say, connect(provider), []
    plain, streamed = call(tools=[WEATHER]).outcome, call(tools=[WEATHER], emit=pieces.append).outcome
    assert ("".join(pieces), len(pieces)) == (say.text or "", len((say.text or "").split()))
    same = [
        (
            replace(r, request_id=None, tool_calls=(), sealed=bool(r.sealed)),
            [(c.name, c.parsed()) for c in r.tool_calls],
        )
        for r in (plain, streamed)
    ]
    assert same[0] == same[1]


@PROVIDERS
def test_a_stream_that_breaks_off_may_have_been_billed(connect, fake_provider, provider):
    fake_provider.respond = lambda seen: Say("One two", midway=lambda: True)
    fault = connect(provider)(emit=lambda text: None).outcome
    assert (fault.code, fault.maybe_billed) == ("garbled", True)


def test_a_server_that_refuses_stream_options_is_asked_without_them(connect, fake_provider):
    refusal = Raw(400, {"error": {"message": "Unrecognized request argument supplied: stream_options"}})
    fake_provider.respond, call = (
        lambda seen: refusal if "stream_options" in seen.body else echo(seen),
        connect("openai"),
    )
    assert call(emit=print).outcome.code == "parameter_refused"
    assert call("Hi", emit=print).adjustments == ("estimated the usage, which the server left out",)


def test_the_sdks_read_the_fake_providers_streams_and_ask_for_them_as_we_do(connect, fake_provider):
    fake_provider.respond, asked = (
        lambda seen: REPLY,
        {"model": "small-1", "messages": [{"role": "user", "content": "Hi"}]},
    )
    with openai.OpenAI(api_key=KEY, base_url=fake_provider.base_url("openai")).chat.completions.stream(
        **asked
    ) as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[1].function.arguments == '{"city": "Rome"}'
    asked["messages"][0]["content"] = [{"type": "text", "text": "Hi"}]
    with anthropic.Anthropic(api_key=KEY, base_url=fake_provider.url).messages.stream(**asked, max_tokens=9) as stream:
        message = stream.get_final_message()
    assert (message.content[1].text, message.content[3].input, message.usage.output_tokens) == (
        REPLY.text,
        {"city": "Rome"},
        10,
    )
    client = genai.Client(api_key=KEY, http_options={"base_url": fake_provider.url, "api_version": "v1beta"})
    chunks = list(client.models.generate_content_stream(model="small-1", contents="Hi"))
    assert chunks[0].candidates[0].content.parts[0].thought
    assert (next(chunk.text for chunk in chunks if chunk.text), chunks[-1].usage_metadata.candidates_token_count) == (
        "Grüße",
        10,
    )
    for provider in ("openai", "anthropic", "gemini"):
        connect(provider)("Hi", max_tokens=9, emit=print)
    sent = [(seen.path, seen.body.get("stream")) for seen in fake_provider.seen]
    assert sent[:3] == sent[3:]
