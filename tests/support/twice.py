"""The `shunter` command, with every message to the broker sent twice."""

from shunter.cli import main
from shunter.workers.broker import Publisher

send = Publisher.send


def send_twice(self, addressed):
    addressed = list(addressed)
    send(self, addressed)
    send(self, addressed)


if __name__ == "__main__":
    Publisher.send = send_twice
    main()
