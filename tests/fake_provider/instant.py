"""A fake OpenAI server that costs next to nothing, so that it is never the limit. It checks nothing.

It prints its port. A call to /SECONDS/v1/chat/completions is answered after so long, and GET /calls gives the
number of calls that have been answered, and the seconds from the first call to the last reply.
"""

import asyncio
import json
import re
import time

REPLY = json.dumps(
    {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "fake",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": "positive"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 60, "completion_tokens": 2, "total_tokens": 62},
    }
).encode()
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Provider(asyncio.Protocol):
    answered, first_call, last_reply = 0, 0, 0

    def connection_made(self, transport):
        self._transport, self._buffer = transport, b""

    def data_received(self, data):
        self._buffer += data
        head, ended, body = self._buffer.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self._buffer = b""
        if head.startswith(b"GET"):
            self._send(b"%d %f" % (Provider.answered, Provider.last_reply - Provider.first_call))
            return
        Provider.first_call = Provider.first_call or time.monotonic()
        if seconds := float(head.split(b"/", 2)[1]):
            asyncio.get_running_loop().call_later(seconds, self._answer)
        else:
            self._answer()

    def _answer(self):
        Provider.answered, Provider.last_reply = Provider.answered + 1, time.monotonic()
        self._send(REPLY)

    def _send(self, body):
        self._transport.write(_HEAD % (len(body), body))


async def main():
    server = await asyncio.get_running_loop().create_server(Provider, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
