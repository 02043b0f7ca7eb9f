"""Writes docs/reference/cli.md from the commands' own help. A test fails when the page is out of date."""

from pathlib import Path

import click

from shunter.cli import shunter

PAGE = Path(__file__).parent.parent / "docs/reference/cli.md"


def render() -> str:
    root = click.Context(shunter, info_name="shunter", terminal_width=100)
    parts = ["# Commands", "`python scripts/cli_reference.py` writes this page.", f"```text\n{root.get_help()}\n```"]
    for name, command in shunter.commands.items():
        parts += [f"## {name}", f"```text\n{click.Context(command, root, name).get_help()}\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
