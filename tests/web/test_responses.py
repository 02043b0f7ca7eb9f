"""OpenAI's Responses API, through the official package, which checks every reply against its types."""

import base64
import json

import openai
import pytest

from tests.fake_provider.latch import Latch
from tests.fake_provider.server import Raw, Say, calling, echo
from tests.support.documents import PNG, files_in, pdf
from tests.support.servers import until
from tests.support.values import WEATHER

pytestmark = pytest.mark.slow

TOOL = {"type": "function", **WEATHER["function"]}


def test_both_apis_become_the_same_call(site, fake_provider):
    client, schema = site().openai(), {"name": "bird", "schema": {"type": "object"}, "strict": False}
    fake_provider.respond = lambda seen: Say("{}")
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    shared = {"model": "small", "temperature": 0.5, "user": "ann", "metadata": {"team": "a"}}
    client.chat.completions.create(
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Looking.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
        ],
        tools=[WEATHER],
        max_completion_tokens=50,
        reasoning_effort="low",
        response_format={"type": "json_schema", "json_schema": schema},
        **shared,
    )
    client.responses.create(
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
        ],
        tools=[TOOL],
        max_output_tokens=50,
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", **schema}},
        include=["reasoning.encrypted_content"],
        **shared,
    )
    first, second = fake_provider.seen
    assert first.body == second.body


def test_images_and_files_come_inline_or_from_an_upload(site, fake_provider):
    client = site().openai()
    upload = client.files.create(file=("a.pdf", pdf("2")), purpose="user_data")
    encoded = {
        name: base64.b64encode(data).decode() for name, data in {"png": PNG, "pdf": pdf("1"), "txt": b"Hi"}.items()
    }
    content = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{encoded['png']}", "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": f"data:application/pdf;base64,{encoded['pdf']}"},
        {"type": "input_file", "file_id": upload.id},
        {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{encoded['txt']}"},
    ]
    assert client.responses.create(model="large", input=[{"role": "user", "content": content}]).output_text == "re: Hi"
    assert files_in(*fake_provider.seen) == [PNG, pdf("1"), pdf("2")]


def test_a_chain_keeps_all_its_turns_and_may_branch(project, any_database, site, fake_provider):
    project.configure(history=2)
    client = site().openai()

    def ask(text, previous, **more):
        return client.responses.create(model="small", input=text, previous_response_id=previous.id, **more)

    opening = [{"role": "developer", "content": "Rhyme."}, {"role": "user", "content": "a"}]
    b = ask("b", client.responses.create(model="small", input=opening, instructions="Only once."))
    c, branch = ask("c", b), ask("x", b)
    ask("d", c, instructions="Now this."), ask("y", branch)
    *_, straight, branched = fake_provider.seen
    assert [text for _, text in straight.turns] == ["a", "re: a", "b", "re: b", "c", "re: c", "d"]
    assert [text for _, text in branched.turns] == ["a", "re: a", "b", "re: b", "x", "re: x", "y"]
    assert (straight.system, branched.system) == ("Now this.\n\nRhyme.", "Rhyme.")
    twice = [ask("e", c, extra_headers={"Idempotency-Key": "k"}).id for _ in range(2)]
    assert twice[0] == twice[1]


@pytest.mark.parametrize("chained", [False, True])
def test_signed_thinking_goes_back_to_its_model_in_a_tool_loop(project, site, fake_provider, chained):
    project.configure({"large": project.model("large", "anthropic")})
    fake_provider.respond = lambda seen: echo(seen) if seen.results else calling(("weather", {}), thinking="Hm.")
    client, question = site().openai(), {"role": "user", "content": "Weather?"}
    first = client.responses.create(model="auto", input=[question], tools=[TOOL])
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    output = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Sunny"}
    rest = (
        {"input": [output], "previous_response_id": first.id}
        if chained
        else {"input": [question, *first.output, output]}
    )
    assert client.responses.create(model="auto", tools=[TOOL], **rest).output_text == "re: Sunny"
    assert fake_provider.seen[1].body["messages"][1]["content"][0]["type"] == "thinking"


def test_a_stream_gives_text_before_the_call_has_ended_and_then_every_item(site, fake_provider):
    client, received = site().openai(), []
    say = Say("One two", thinking="Hm.", cites="https://a.example", calls=[("weather", {"city": "Oslo"})])
    say.midway = lambda: until(lambda: any(event.type.endswith("text.delta") for event in received)) and None
    fake_provider.respond = lambda seen: say
    with client.responses.stream(model="small", input="Count.", tools=[TOOL]) as stream:
        for event in stream:
            received.append(event)
        whole = stream.get_final_response()
    assert [event.sequence_number for event in received] == list(range(len(received)))
    done = [event.item.model_dump() for event in received if event.type == "response.output_item.done"]
    assert (
        [item["type"] for item in done]
        == [item.type for item in whole.output]
        == ["message", "function_call", "reasoning"]
    )
    assert (whole.output_text, whole.output[0].content[0].annotations[0].url) == ("One two", "https://a.example")
    assert (whole.usage.total_tokens, client.responses.retrieve(whole.id).output_text) == (110, "One two")


def test_a_stream_that_breaks_off_raises(site, fake_provider):
    client, received = site().openai(), []
    fake_provider.respond = lambda seen: Say("One two", midway=lambda: until(lambda: len(received) > 4))
    with pytest.raises(openai.APIError, match="in the middle of its reply"):  # noqa: PT012
        for event in client.responses.create(model="small", input="Count.", stream=True):
            received.append(event.type)
    assert received[-1] == "response.failed"


@pytest.mark.parametrize(
    ("say", "status", "part"),
    [(Say("It was", "length"), "incomplete", "output_text"), (Say(None, "refused"), "completed", "refusal")],
)
def test_a_reply_that_is_cut_off_or_refused_is_no_error(site, fake_provider, say, status, part):
    fake_provider.respond = lambda seen: say
    client = site().openai()
    *_, last = client.responses.create(model="small", input="Hi", stream=True)
    for response in (last.response, client.responses.create(model="small", input="Hi")):
        assert (response.status, response.output[0].content[0].type) == (status, part)


def test_a_background_response_is_retrieved_streamed_or_cancelled(site, fake_provider):
    client, latch = site().openai(), Latch(fake_provider, after=0)
    kept, dropped = (client.responses.create(model="small", input=text, background=True) for text in ("a", "b"))
    latch.wait_until_holding(2)
    assert (kept.status, client.responses.retrieve(kept.id).status) == ("queued", "in_progress")
    with pytest.raises(openai.BadRequestError, match="no answer to continue from"):
        client.responses.create(model="small", input="c", previous_response_id=kept.id)
    assert client.responses.cancel(dropped.id).status == "cancelled"
    latch.open()
    *_, last = client.responses.retrieve(kept.id, stream=True)
    assert (last.response.output_text, last.response.background) == ("re: a", True)
    assert [client.responses.cancel(each.id).status for each in (kept, dropped)] == ["completed", "cancelled"]
    fake_provider.respond = lambda seen: Raw(400, {"error": {"message": "No."}})
    bad = client.responses.create(model="small", input="d", background=True)
    assert until(lambda: client.responses.retrieve(bad.id).error).code == "invalid_prompt"


def test_a_stream_from_the_reference_ends_with_its_task_and_cost(site):
    client = site().openai()
    *_, last = client.responses.create(model="large", input="Hi", stream=True)
    client.responses.create(model="large", input="Meanwhile, the first stream's last chunks are stored.")
    *_, again = client.responses.retrieve(last.response.id, stream=True)
    assert last.response.shunter == again.response.shunter == client.responses.retrieve(last.response.id).shunter


def test_one_key_reaches_no_others_responses_and_none_that_is_deleted_or_unstored(site):
    web = site()
    own, other, operator = (web.openai(web.key(name, operator=name == "c")) for name in "abc")
    kept, unstored, deleted = (own.responses.create(model="small", input="Hi", store=n != 1).id for n in range(3))
    own.responses.delete(deleted)
    for client, name in ((other, kept), (operator, kept), (own, unstored), (own, deleted)):
        for act in (client.responses.retrieve, client.responses.cancel, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                act(name)
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="small", input="Go on.", previous_response_id=name)
    assert own.responses.retrieve(kept).output_text == "re: Hi"


def test_what_cannot_be_done_gets_a_clear_400(site, fake_provider):
    client = site(workers=False).openai()
    for fields, message in (
        ({"tools": [{"type": "web_search"}]}, "a tool of type 'web_search' is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "'prompt' is not supported"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"input\[0\]: an 'item_reference'"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "a part must be"),
        ({"reasoning": {"mode": "pro"}}, "changes the price"),
        ({"background": True, "store": False}, "must be stored"),
        ({"extra_body": {"n": 2}}, "a response has one reply"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            client.responses.create(**{"model": "auto", "input": "Hi"} | fields)


def test_it_is_a_batch_endpoint(site):
    client = site().openai()
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": {"model": "small", "input": "Hi"}}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch, wrong = (
        client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")
        for endpoint in ("/v1/responses", "/v1/embeddings")
    )
    result = client.files.content(until(lambda: client.batches.retrieve(batch.id).output_file_id)).json()
    assert openai.types.responses.Response.model_validate(result["response"]["body"]).output_text == "re: Hi"
    assert (wrong.status, "endpoint is for embeddings" in wrong.errors.data[0].message) == ("failed", True)


def test_a_batchs_response_does_not_claim_to_be_stored(site):
    client = site().openai()
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": {"model": "small", "input": "Hi"}}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    result = client.files.content(until(lambda: client.batches.retrieve(batch.id).output_file_id)).json()
    assert result["response"]["body"]["store"] is False


def test_an_unknown_route_says_which_ones_exist(site):
    web = site(workers=False)
    for method, path, status in (
        ("POST", "/v1/completions", 404),
        ("POST", "/responses", 404),
        ("GET", "/v1/embeddings", 405),
    ):
        message = web.send(method, path, status=status).json()["error"]["message"]
        assert f"no route {method} '{path}'" in message
        assert "POST /v1/responses, GET|DELETE /v1/responses/{response_id}" in message
