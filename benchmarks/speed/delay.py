"""A TCP proxy to a port of this machine, which adds so many milliseconds to each round trip. It prints its own port."""

import asyncio
import contextlib
import sys


async def relay(reader, writer, delay_s):
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            loop.call_later(delay_s, writer.write, data)
    loop.call_later(delay_s, writer.close)


async def main(port, round_trip_ms):
    async def connect(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        # All of the delay is in one direction, since each timer also overshoots a little.
        await asyncio.gather(relay(client_reader, writer, round_trip_ms / 1000), relay(reader, client_writer, 0))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
