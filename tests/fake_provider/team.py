"""A fake model that plays each role of a team. It knows only what its own prompt shows."""

import re

from tests.fake_provider.server import Say

FACT = re.compile(r"PLANTED \w+ is \d+")


def role(seen):
    found = re.match(r"You are (?:the|a) (\w+)", seen.system)
    return found and found[1]


def part(seen, name):
    found = re.search(rf"<{name}>\n(.*?)\n</{name}>", seen.turns[0][1], re.DOTALL)
    return found[1] if found else ""


def facts_in(passages):
    path = None
    for line in passages.split("\n"):
        path = line.removeprefix("File: ") if line.startswith("File: ") else path
        if found := FACT.search(line):
            yield f"{path}:{line.partition('|')[0]} {found[0]}"


def team(seen):
    cited = "\n".join(re.findall(rf"(?m)^\S+:\d+ {FACT.pattern}", part(seen, "findings") + part(seen, "research")))
    text = {
        "scout": "DONE" if cited else "SEARCH: planted",
        "reader": "\n".join(facts_in(part(seen, "passages"))) or "NOTHING",
        "planner": "The parts:\nHow is data stored?\nHow do services talk?",
        "researcher": f"Notes on {part(seen, 'question') or 'the task'}",
        "merger": cited or "NOTHING",
        "writer": cited or part(seen, "findings"),
        "builder": f"Built {'again' if part(seen, 'objections') else 'once'}. {cited}".strip(),
        "tester": "No defects.",
        "validator": "PASS",
    }.get(role(seen), f"re: {seen.prompt}")
    return Say(text, tokens=(sum(len(said) for _, said in seen.turns) // 4 + len(seen.system) // 4, len(text) // 4 + 1))


def plant(file, fact):
    """In the middle of the file. Returns the fact as it should be cited, but for the path."""
    lines = file.read_text().split("\n")
    lines.insert(middle := len(lines) // 2, f"# PLANTED {fact}")
    file.write_text("\n".join(lines))
    return f"{middle + 1} PLANTED {fact}"
