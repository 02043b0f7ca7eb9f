"""Four kinds of work, on which `small` costs a thirtieth of `large` and is right 97% of the time."""

import json
import random
import re
from collections.abc import Callable
from typing import NamedTuple

from tests.fake_provider.server import Say

TAGS = ["billing", "delivery", "quality", "refund", "praise"]
INVOICE = {
    "type": "object",
    "properties": {
        "vendor": {"type": "string"},
        "total": {"type": "number"},
        "currency": {"enum": ["EUR", "USD"]},
        "due": {"type": ["string", "null"]},
        "note": {"type": "string"},
    },
    "required": ["vendor", "total", "currency"],
}
FAULT = "invented"


def tagging(n, model, right):
    tags = random.Random(n).sample(TAGS, 3)
    return ", ".join(random.Random(f"{n}{model}").sample(tags if right else tags[:2], 2 + right))


def reasoning(n, model, right):
    return f"As {model} sees it, one might say Answer: A, but that overlooks much.\nAnswer: {'BCDE'[(n + right) % 4]}"


def extraction(n, model, right):
    total = n + (not right)
    fields = {"vendor": f"Firm {n}", "currency": "EUR", "note": f"{model} thinks that invoice {n} is much as usual."}
    return json.dumps(fields | ({"total": float(total), "due": None} if model == "small-1" else {"total": total}))


def summary(n, model, right):
    return f"{'In short' if model == 'small-1' else 'To sum up'}, report {n} says {'plain' if right else FAULT} things."


class Job(NamedTuple):
    reply: Callable[[int, str, bool], str]
    options: tuple[str, ...]
    output_tokens: int
    error_rate: float = 0.03

    def is_right(self, n, model):
        return model != "small-1" or random.Random(-n).random() >= self.error_rate

    def respond(self, seen):
        if is_judging(seen):
            return Say(verdict(seen), tokens=(len(seen.system + seen.prompt) // 4, 5))
        n = int(re.search(r"item (\d+)", seen.prompt)[1])
        text = self.reply(n, seen.model, self.is_right(n, seen.model))
        return Say(text, tokens=(len(seen.system + seen.prompt) // 4, self.output_tokens))

    def prepare(self, project, **routing):
        prices = {"small": (0.1, 0.5), "large": (3, 15), "middle": (1, 5)}
        names = ["small", "large", *(["middle"] if routing.get("judge") == "middle" else [])]
        models = {
            n: project.model(n, concurrency=16, input_per_mtok=prices[n][0], output_per_mtok=prices[n][1])
            for n in names
        }
        project.configure(models, routing=routing)
        project.write("invoice.json", json.dumps(INVOICE))
        project.fake_provider.respond = self.respond

    def quality(self, lines):
        """The true share of right answers among a run's results."""
        return sum(self.is_right(int(line["custom_id"]), f"{line['shunter']['model']}-1") for line in lines) / len(
            lines
        )


JOBS = {
    "tagging": Job(tagging, ("--labels", ",".join(TAGS), "--multi-label"), 10),
    "reasoning": Job(reasoning, ("--regex", "Answer: ([A-J])"), 300),
    "extraction": Job(extraction, ("--schema", "invoice.json", "--compare", "vendor,total,currency,due"), 60),
    "summaries": Job(summary, (), 80),
}


def items(count, start=0):
    filler = "This is the text of the item, which goes on for a while. " * 25
    return [{"id": str(n), "text": f"item {n}. {filler}"} for n in range(start, start + count)]


def is_judging(seen):
    return "<reply-A-" in seen.prompt


def judged_replies(seen):
    return [re.search(rf"<reply-{side}-\w+>\n(.*?)\n</reply", seen.prompt, re.DOTALL)[1] for side in "AB"]


def verdict(seen):
    first, second = (FAULT in reply for reply in judged_replies(seen))
    return "tie" if first == second else "AB"[first]
