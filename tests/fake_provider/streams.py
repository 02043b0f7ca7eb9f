"""A provider's whole reply as its stream of events. `tests/providers/test_streams.py` checks these against the SDKs."""

import itertools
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
    if "reasoning_content" in choice["message"]:
        deltas += [{"reasoning_content": half} for half in halves(choice["message"]["reasoning_content"])]
    deltas += [{"content": word} for word in words(choice["message"]["content"])]
    deltas += [{"annotations": [note]} for note in choice["message"].get("annotations", ())]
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


def responses(reply, request):
    numbers = itertools.count()

    def event(kind, **fields):
        return (
            f"event: response.{kind}\n{data({'type': f'response.{kind}', 'sequence_number': next(numbers), **fields})}"
        )

    yield event("created", response=reply | {"status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(reply["output"]):
        yield event("output_item.added", output_index=index, item=item | ({"content": []} if "content" in item else {}))
        for number, part in enumerate(item.get("content", ())):
            place = {"item_id": item["id"], "output_index": index, "content_index": number}
            yield event("content_part.added", **place, part=part | ({"text": ""} if "text" in part else {}))
            yield from (
                event("output_text.delta", **place, delta=word, logprobs=[]) for word in words(part.get("text"))
            )
        yield event("output_item.done", output_index=index, item=item)
    yield event(reply["status"], response=reply)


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
        for piece in [part | {"text": word} for word in words(part["text"])] if "text" in part else [part]:
            yield data({"candidates": [{"content": {"role": "model", "parts": [piece]}}]})
    yield data(reply | {"candidates": [candidate | {"content": {"role": "model", "parts": [{"text": ""}]}}]})


ALL = {"openai": openai, "responses": responses, "anthropic": anthropic, "gemini": gemini}
