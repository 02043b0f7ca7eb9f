"""What Shunter must not stand in the way of: a server's own keys, thinking, annotations, several choices."""

import itertools
import json

import openai
import pytest

from shunter import InputError
from shunter.formats import chat
from tests.fake_provider.server import Say
from tests.support.servers import until

HELLO = [{"role": "user", "content": "Hello"}]
VLLM = {"chat_template_kwargs": {"enable_thinking": False}, "min_p": 0.1, "guided_json": {"properties": {"url": {}}}}


@pytest.mark.slow
def test_unknown_keys_reach_a_named_compatible_model_and_no_other(project, site, fake_provider):
    small = project.model("small", extra_body={"min_p": 0.2})
    project.configure({"small": small, "large": project.model("large", "anthropic")})
    client, fake_provider.extra_keys = site().openai(), VLLM
    client.chat.completions.create(model="small", messages=HELLO, extra_body=VLLM)
    client.responses.create(model="small", input="Hello", extra_body=VLLM)
    assert [seen.body.items() >= (VLLM | {"min_p": 0.2}).items() for seen in fake_provider.seen] == [True, True]
    for model in ("auto", "large"):
        with pytest.raises(openai.BadRequestError, match="passed on only if the request names one model"):
            client.chat.completions.create(model=model, messages=HELLO, extra_body=VLLM)


@pytest.mark.parametrize(
    "key",
    [
        *({name: 9} for name in ("best_of", "n_predict", "max_new_tokens", "maxOutputTokens", "min_tokens", "n_cmpl")),
        {"options": {"num_predict": -1}},
        {"sampling_params": {"n": 9}},
        {"models": ["dearer"]},
        {"plugins": [{"id": "web"}]},
        {"max_cost": 1},
        {"api_base": "x"},
        {"apiKey": "x"},
        {"kv_transfer_params": {"remote_host": "x"}},
        {"anything": ["http://elsewhere.example"]},
        {"chat_template": "{{ 1 }}"},
        {"prompt": "A longer one."},
    ],
    ids=str,
)
def test_a_key_that_could_break_a_budget_or_name_an_address_is_refused(key):
    with pytest.raises(InputError, match=next(iter(key))):
        chat.request_fields({"model": "small", "messages": HELLO} | key)


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "responses"])
def test_thinking_and_annotations_come_back(project, site, fake_provider, provider):
    project.configure({"small": project.model("small", provider)})
    fake_provider.respond = lambda seen: Say("A wren.", thinking="Hm.", cites="https://a.example")
    client = site().openai()
    with client.chat.completions.stream(model="small", messages=HELLO) as stream:
        streamed = stream.get_final_completion()
    for completion in (streamed, client.chat.completions.create(model="small", messages=HELLO)):
        message = completion.choices[0].message
        assert (message.reasoning_content, message.annotations[0].url_citation.url) == ("Hm.", "https://a.example")
    thought, message = client.responses.create(model="small", input="Hello").output
    assert (thought.summary[0].text, message.content[0].annotations[0].url) == ("Hm.", "https://a.example")


@pytest.mark.slow
def test_n_gives_that_many_choices_from_any_provider(site, fake_provider):
    client, numbers = site().openai(), itertools.count()
    fake_provider.respond = lambda seen: Say(f"Reply {next(numbers) % 3}")
    with client.chat.completions.stream(
        model="large", messages=HELLO, n=3, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    whole = client.chat.completions.create(model="small", messages=HELLO, n=3, seed=4)
    for completion in (streamed, whole):
        assert sorted(choice.message.content for choice in completion.choices) == ["Reply 0", "Reply 1", "Reply 2"]
        assert ([choice.index for choice in completion.choices], completion.usage.total_tokens) == ([0, 1, 2], 330)
    assert (whole.shunter["cost_usd"], len({seen.body["seed"] for seen in fake_provider.seen[3:]})) == (0.00036, 3)


@pytest.mark.slow
def test_a_prompt_that_no_window_holds_has_openais_own_code(project, site):
    project.configure({"small": project.model("small", context_window=100)})
    client = site().openai()
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(model="auto", input="word " * 500)
    assert raised.value.code == "context_length_exceeded"
    body = {"model": "auto", "input": "word " * 500}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    errors = client.files.content(until(lambda: client.batches.retrieve(batch.id).error_file_id)).json()
    assert errors["response"]["body"]["error"]["code"] == "context_length_exceeded"
