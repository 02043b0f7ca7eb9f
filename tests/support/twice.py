"""The `shunter` command, with every message to the broker sent twice."""

from shunter.broker.publisher import Publisher
from shunter.cli import main

send = Publisher.send


def send_twice(self, *arguments, **options):
    send(self, *arguments, **options)
    send(self, *arguments, **options)


if __name__ == "__main__":
    Publisher.send = send_twice
    main()
