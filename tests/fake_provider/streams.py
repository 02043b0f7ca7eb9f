"""A provider's whole reply as its stream of events. `tests/providers/test_streams.py` checks these against the SDKs."""

import json
import re


def words(text):
    return re.findall(r"\s*\S+|\s+", text or "")


def data(event):
    return f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n"


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def openai(reply, request):
    (choice,), head = reply["choices"], reply | {"object": "chat.completion.chunk", "usage": None}
    deltas = [{"role": "assistant", "content": "", "refusal": choice["message"]["refusal"]}]
    deltas += [{"content": word} for word in words(choice["message"]["content"])]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": half}}]}
            for half in halves(call["function"]["arguments"])
        ]
    yield ": a comment\n\n"
    for delta, finish in (*((delta, None) for delta in deltas), ({}, choice["finish_reason"])):
        yield data(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
    if request.get("stream_options", {}).get("include_usage"):
        yield data(head | {"choices": [], "usage": reply["usage"]})
    yield "data: [DONE]\n\n"


def anthropic(reply, request):
    def event(kind, **fields):
        return f"event: {kind}\n{data({'type': kind, **fields})}"

    yield event(
        "message_start",
        message=reply | {"content": [], "stop_reason": None, "usage": reply["usage"] | {"output_tokens": 1}},
    )
    yield event("ping")
    for index, block in enumerate(reply["content"]):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in words(block["text"])]
        elif block["type"] == "thinking":
            empty, deltas = (
                {"thinking": "", "signature": ""},
                [{"type": f"{n}_delta", n: block[n]} for n in ("thinking", "signature")],
            )
        else:
            empty, deltas = (
                {"input": {}},
                [{"type": "input_json_delta", "partial_json": half} for half in halves(json.dumps(block["input"]))],
            )
        yield event("content_block_start", index=index, content_block=block | empty)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield event("message_delta", delta=ending, usage={"output_tokens": reply["usage"]["output_tokens"]})
    yield event("message_stop")


def gemini(reply, request):
    (candidate,) = reply["candidates"]
    for part in candidate.get("content", {}).get("parts", ()):
        for piece in [{"text": word} for word in words(part["text"])] if "text" in part else [part]:
            yield data({"candidates": [{"content": {"role": "model", "parts": [piece]}}]})
    yield data(reply | {"candidates": [candidate | {"content": {"role": "model", "parts": [{"text": ""}]}}]})


ALL = {"openai": openai, "anthropic": anthropic, "gemini": gemini}
