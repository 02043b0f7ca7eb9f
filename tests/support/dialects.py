"""Each provider's side of the wire: what it accepts, and how it answers.

`tests/providers/test_against_sdks.py` holds these against the providers' own SDKs.
"""

import base64
import re


class Refusal(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Refusal(complaint)


def only(value, keys):
    require(set(value) <= set(keys), f"unknown keys {set(value) - set(keys)}")


def objects_in(schema):
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            yield schema
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        yield from objects_in(child)


class OpenAI:
    KEYS = (
        *("model", "messages", "temperature", "top_p", "max_tokens", "max_completion_tokens", "stop", "seed"),
        *(
            "presence_penalty",
            "frequency_penalty",
            "response_format",
            "reasoning_effort",
            "verbosity",
            "user",
        ),
        *("logit_bias", "logprobs", "top_logprobs", "metadata", "store"),
    )

    def key(self, headers):
        return headers.get("authorization", "").removeprefix("Bearer ")

    def bad_key(self, key):
        return 401, self.error(401, f"Incorrect API key provided: {key}.", code="invalid_api_key")

    def error(self, status, message, **fields):
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None} | fields}

    def read(self, body, headers):
        only(body, self.KEYS)
        require(0 <= body.get("temperature", 1) <= 2, "temperature")
        require(not {"max_tokens", "max_completion_tokens"} <= set(body), "two output limits")
        require(body.get("max_tokens", 1) >= 1, "max_tokens")
        if wanted := body.get("response_format", {}).get("json_schema"):
            require(re.fullmatch(r"[\w-]{1,64}", wanted["name"], re.ASCII), "the schema's name")
            for part in objects_in(wanted["schema"]) if wanted.get("strict") else ():
                require(part.get("additionalProperties") is False, "a strict schema has an open object")
                require(
                    set(part.get("required", ())) == set(part["properties"]),
                    "a strict schema has optional fields",
                )
        turns = []
        for message in body["messages"]:
            only(message, ("role", "content", "name"))
            require(message["role"] in ("system", "user", "assistant"), "role")
            content = message["content"]
            if isinstance(content, list):
                require(all(part[part["type"]] is not None for part in content), "part")
                content = "\n\n".join(part["text"] for part in content if part["type"] == "text")
            turns.append((message["role"], content))
        require(turns, "no messages")
        return "\n\n".join(text for role, text in turns if role == "system"), [t for t in turns if t[0] != "system"]

    def reply(self, model, say):
        refused = say.finish == "refused"
        message = {"role": "assistant", "content": say.text, "refusal": "I cannot help." if refused else None}
        usage = {
            "prompt_tokens": say.tokens[0],
            "completion_tokens": say.tokens[1],
            "total_tokens": sum(say.tokens),
        }
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "stop" if refused else say.finish,
            "logprobs": None if say.logprob is None else {"content": [{"token": say.text, "logprob": say.logprob}]},
        }
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": model}
        return head | {"choices": [choice], "usage": say.usage or usage}


class Anthropic:
    KEYS = ("model", "messages", "max_tokens", "system", "stop_sequences", "output_config", "thinking")
    OLDER_KEYS = ("temperature", "top_p", "top_k")

    def key(self, headers):
        return headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")

    def bad_key(self, key):
        return 401, self.error(401, "invalid x-api-key", type="authentication_error")

    def error(self, status, message, **fields):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message} | fields}

    def read(self, body, headers):
        require(re.fullmatch(r"20\d\d-\d\d-\d\d", headers.get("anthropic-version", "")), "anthropic-version")
        only(body, self.KEYS + (self.OLDER_KEYS if headers["anthropic-version"] == "2023-06-01" else ()))
        require(body["max_tokens"] >= 1, "max_tokens")
        require(0 <= body.get("temperature", 1) <= 1, "temperature")
        require(body.get("system", "-").strip(), "blank system prompt")
        if wanted := body.get("output_config", {}).get("format"):
            require(
                all(part.get("additionalProperties") is False for part in objects_in(wanted["schema"])),
                "open object",
            )
            require("'minimum':" not in repr(wanted["schema"]), "bounds in a schema")
        turns = []
        for message in body["messages"]:
            only(message, ("role", "content"))
            require(message["role"] in ("user", "assistant"), "role")
            texts = [block["text"] for block in message["content"] if block["type"] == "text"]
            require(message["content"] and all(text.strip() for text in texts), "blank text")
            for source in (block["source"] for block in message["content"] if block["type"] != "text"):
                require(source.get("url") or base64.b64decode(source["data"], validate=True), "image")
            turns.append((message["role"], "\n\n".join(texts)))
        require(turns[0][0] == "user", "the first turn is not the user's")
        require(turns[-1][0] == "user" or turns[-1][1] == turns[-1][1].rstrip(), "a last turn ends in white space")
        return body.get("system", ""), turns

    def reply(self, model, say):
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [] if say.text is None else [{"type": "text", "text": say.text}],
            "stop_reason": {"stop": "end_turn", "length": "max_tokens", "refused": "refusal"}[say.finish],
            "stop_sequence": None,
            "usage": say.usage or {"input_tokens": say.tokens[0], "output_tokens": say.tokens[1]},
        }


class Gemini:
    CONFIG_KEYS = (
        *("temperature", "topP", "topK", "maxOutputTokens", "stopSequences", "seed", "presencePenalty"),
        *("frequencyPenalty", "responseMimeType", "responseJsonSchema", "thinkingConfig"),
    )

    def key(self, headers):
        return headers.get("x-goog-api-key")

    def bad_key(self, key):
        detail = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}
        return 400, self.error(400, "API key not valid.", details=[detail])

    def error(self, status, message, **fields):
        return {"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"} | fields}

    def read(self, body, headers):
        only(body, ("contents", "systemInstruction", "generationConfig"))
        config = body.get("generationConfig", {})
        only(config, self.CONFIG_KEYS)
        require(
            "responseJsonSchema" not in config or config["responseMimeType"] == "application/json",
            "mime type",
        )
        turns = []
        for content in body["contents"]:
            require(content["role"] in ("user", "model") and content["parts"], "role or parts")
            for part in content["parts"]:
                only(part, ("text", "inlineData", "fileData"))
                require(len(part) == 1 and all(part.values()), "an empty part")
            text = "\n\n".join(part["text"] for part in content["parts"] if "text" in part)
            turns.append(("user" if content["role"] == "user" else "assistant", text))
        require(turns, "no contents")
        return "".join(part["text"] for part in body.get("systemInstruction", {}).get("parts", ())), turns

    def reply(self, model, say):
        candidate = {"finishReason": {"stop": "STOP", "length": "MAX_TOKENS", "refused": "SAFETY"}[say.finish]}
        if say.text is not None:
            candidate["content"] = {"role": "model", "parts": [{"text": say.text}]}
        usage = {"promptTokenCount": say.tokens[0], "candidatesTokenCount": say.tokens[1]}
        return {"candidates": [candidate], "usageMetadata": say.usage or usage, "modelVersion": model}


ALL = {"openai": OpenAI(), "anthropic": Anthropic(), "gemini": Gemini()}
