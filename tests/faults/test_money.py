"""Budgets, and the pause of a batch whose early replies are bad."""

import time

import pytest

from tests.fake_provider.latch import Latch
from tests.fake_provider.server import HangUp, Say, echo
from tests.support.project import answer, rows
from tests.support.servers import until


def bill(fake_provider, input_price=10, output_price=30):
    return (
        sum(seen.billed[0] * input_price + seen.billed[1] * output_price for seen in fake_provider.seen if seen.billed)
        / 1e6
    )


def writes(tokens):
    """Return a responder for a model that wants to write this many tokens, but obeys its limit."""

    def respond(seen):
        time.sleep(0.02)
        limit = seen.body["max_tokens"]
        return Say(f"re: {seen.prompt}", "length" if limit < tokens else "stop", (10, min(tokens, limit)))

    return respond


def test_twenty_calls_of_up_to_ten_cents_never_pass_a_dollar(either, fake_provider):
    either.configure({"large": either.model("large", concurrency=20, input_per_mtok=0, output_per_mtok=100)})
    fake_provider.respond = writes(1000)
    receipt = either.run(rows(20), "--max-tokens", "1000", "--budget", "1", status=3).json
    assert (receipt["succeeded"], receipt["cost_usd"], bill(fake_provider, 0, 100)) == (10, 1, 1)


def test_a_batch_uses_its_budget_pauses_with_its_results_and_resumes_with_more(any_database, fake_provider):
    project = any_database
    fake_provider.respond = writes(20)
    # One call's worst case, at 4,096 tokens, is more than the whole budget.
    first = project.run(rows(100, model="large"), "--budget", "$0.05", status=3)
    assert 0.0475 <= bill(fake_provider) == pytest.approx(first.json["cost_usd"])
    assert (bill(fake_provider) <= 0.05, first.json["cut_off"], first.json["why"][0]["code"]) == (True, 0, "budget")
    assert "Raise --budget" in first.err
    assert "No worker" not in project.shunter("status").out
    assert sum(line["error"] is None for line in project.lines()) == first.json["succeeded"]
    paid = len(fake_provider.seen)
    project.run(rows(100, model="large"), status=3)
    assert len(fake_provider.seen) == paid
    project.run(rows(100, model="large"), "--budget", "5")
    assert [answer(line) for line in project.lines()] == [f"re: {row['prompt']}" for row in rows(100)]
    assert len(fake_provider.seen) == 100


def test_a_reply_that_only_the_budget_cut_off_is_asked_for_again(project, fake_provider):
    fake_provider.respond = writes(500)
    assert project.run(rows(1, model="large"), "--budget", "0.01", status=3).json["succeeded"] == 0
    assert bill(fake_provider) <= 0.01
    assert project.run(rows(1, model="large"), "--budget", "1").json["cut_off"] == 0


def test_a_budget_holds_over_a_crash_with_calls_in_flight(project, fake_provider):
    latch = Latch(fake_provider, after=4, respond=writes(100))
    command = (
        "run",
        project.write("in.jsonl", rows(40, model="large")),
        "-o",
        "out.jsonl",
        "--max-tokens",
        "100",
        "--budget",
        "0.04",
    )
    run = project.start(*command)
    latch.wait_until_holding(4)
    run.signal_all()
    run.process.wait()
    latch.open()
    project.shunter(*command, status=3)
    assert 0.03 < bill(fake_provider) <= 0.04


def test_the_days_budget_covers_every_batch_and_can_be_raised_while_it_waits(project, fake_provider):
    fake_provider.respond = writes(100)
    project.run(rows(3, model="large", max_tokens=100))
    project.configure(daily_budget_usd=0.02)
    assert "Raise daily_budget_usd" in project.run(rows(20, model="large", max_tokens=100), status=3).err
    assert len(fake_provider.seen) == 6
    project.shunter("submit", "in.jsonl")
    project.start("up")
    until(lambda: "midnight UTC" in project.shunter("status").out)
    project.configure(daily_budget_usd=1)
    project.shunter("results", "batch_2", "-o", "out.jsonl", "--wait")


def test_a_batch_that_is_out_of_money_holds_up_no_other(project, fake_provider):
    project.shunter("submit", project.write("a.jsonl", rows(30, model="small")), "--budget", "0", "--priority", "9")
    assert project.run([{"prompt": "Other", "model": "small"}]).json["succeeded"] == len(fake_provider.seen) == 1
    assert "batch_1" in project.shunter("doctor", status=1).out
    project.shunter("results", "batch_1", "-o", "a.csv", "--wait", status=3)


@pytest.mark.parametrize("budget", ["batch", "day"])
def test_a_row_that_is_too_large_for_the_budget_stops_no_other(project, budget):
    project.configure(**{"daily_budget_usd": 1} if budget == "day" else {})
    large = [{"prompt": f"{n} " + "word " * 24_000, "model": "large"} for n in range(3)]
    run = project.run([*large, *rows(60, model="large")], *(["--budget", "1"] if budget == "batch" else []), status=3)
    assert (run.json["succeeded"], "may cost $1.20" in run.err, "midnight" in run.err) == (60, True, False)


def test_input_that_a_gateway_adds_is_reserved_for_once(project, fake_provider):
    project.configure({"large": project.model("large", concurrency=20)})
    fake_provider.respond = lambda seen: time.sleep(0.1) or Say("Hi", tokens=(2000, 10))
    project.run(rows(80), "--budget", "1", "--max-tokens", "10", status=3)
    assert 0.95 < bill(fake_provider) <= 1


def test_the_day_counts_calls_that_were_made_while_it_had_no_budget(project, fake_provider):
    for count, budget, status in ((1, 0.02, 0), (20, None, 0), (30, 0.02, 3)):
        project.configure(daily_budget_usd=budget)
        project.run(rows(count, model="large", max_tokens=10), status=status)
    assert len(fake_provider.seen) == 20


@pytest.mark.parametrize("body", [{"max_tokens": None}, {"n": 3}, {"generationConfig": {"maxOutputTokens": 9}}])
def test_extra_body_cannot_lift_the_output_limit(project, body):
    project.configure({"small": project.model("small", extra_body=body)})
    assert "would defeat every budget" in project.shunter("models", status=2).err


def test_a_tasks_own_budget_counts_a_call_whose_end_is_unknown(client, fake_provider):
    fake_provider.respond = lambda seen: HangUp()
    with client.workers():
        result = client.result(client.submit("Hi", max_cost_usd=0.005), timeout=120)
    assert (result.state, result.cost_usd <= 0.005, len(fake_provider.seen)) == ("failed", True, 1)


@pytest.mark.parametrize(
    ("reply", "options", "advice"),
    [
        (Say("Well, I", "length"), (), "Raise --max-tokens"),
        (Say("Perhaps"), ("--labels", "yes,no"), "failed their check"),
    ],
)
def test_a_batch_with_bad_early_replies_pauses_and_says_what_to_change(project, fake_provider, reply, options, advice):
    fake_provider.respond = lambda seen: reply
    assert advice in project.run(rows(150, model="small"), *options, status=3).err
    paid = len(fake_provider.seen)
    project.run(rows(150, model="small"), *options, status=3)
    assert len(fake_provider.seen) == paid < 60
    fake_provider.respond = lambda seen: Say("yes")
    project.run(rows(150, model="small"), *options, "--keep-going", status=1)
    assert len(fake_provider.seen) == 150


def test_a_few_bad_replies_pause_nothing(project, fake_provider):
    fake_provider.respond = lambda seen: Say(None) if seen.prompt.endswith("7.") else echo(seen)
    assert project.run(rows(100, model="small"), status=1).json["failed"] == 10
