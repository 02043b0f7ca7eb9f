"""Measuring tags, fields, reasoning and free text through the queues, and jobs that repeat."""

import csv
import json
import re

import pytest

from tests.fake_provider.jobs import JOBS, is_judging, items
from tests.fake_provider.server import Say

TEMPLATE = ("--template", "Read this. {text}")


def share(receipt):
    return receipt["cost_usd"] / receipt["reference_cost_usd"]


def table(project):
    with (project.folder / "out.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["tagging", "reasoning", "extraction"])
def test_replies_that_differ_only_in_form_are_cheap_and_need_no_judge(project, fake_provider, name):
    (job := JOBS[name]).prepare(project)
    receipt = project.run(items(600), *TEMPLATE, *job.options, "--quality", "0.8").json
    assert (share(receipt) < 0.45, receipt["quality"]["judges"]) == (True, [])


def test_the_first_group_of_a_regex_and_several_labels_get_their_columns(project):
    command = ("run", project.write("in.jsonl", items(1)), "-o", "out.csv", *TEMPLATE)
    JOBS["reasoning"].prepare(project)
    project.shunter(*command, *JOBS["reasoning"].options)
    assert table(project)[0]["answer"] == "C"
    JOBS["tagging"].prepare(project)
    project.shunter(*command, *JOBS["tagging"].options)
    assert json.loads(table(project)[0]["response"]) == ["billing", "refund", "praise"]


def test_an_expected_answer_that_is_no_list_of_the_labels_is_a_bad_row(project):
    rows = [{"prompt": "Hi", "expected": "billing and refund"}]
    assert "line 1: 'billing and refund' is not a list" in project.run(rows, *JOBS["tagging"].options, status=2).err


def test_replay_refuses_a_field_that_no_answer_has(project):
    outcomes = {name: {"score": 1, "output_tokens": 9, "answer": '{"a": 1}'} for name in ("cheap", "best")}
    assert "has that field" in replayed(project, lambda n: outcomes, "--compare", "b", status=2).err


def test_a_pilot_shows_which_field_differs_and_the_judge_is_spared_the_settled_rows(project, fake_provider):
    (job := JOBS["extraction"]._replace(error_rate=0.4)).prepare(project)
    receipt = project.run(items(200), *TEMPLATE, "--schema", "invoice.json", "--sample", "50").json
    asked = [int(re.search(r"item (\d+)", seen.prompt)[1]) for seen in fake_provider.seen if is_judging(seen)]
    right = sum(job.is_right(int(line["custom_id"]), "small-1") for line in project.lines())
    assert (len(asked), all(job.is_right(n, "small-1") for n in asked)) == (right, True)
    assert receipt["quality"]["fields"] == {
        "small": {"total": right / 50, "vendor": 1, "currency": 1, "due": 1, "note": 1}
    }
    said = project.shunter("report", "batch_1", status=3).out
    assert (f"small agrees on total {right / 50:.0%}" in said, "a model's opinion" in said) == (True, True)


def test_free_text_is_measured_by_a_judge_that_follows_the_rubric(project, fake_provider):
    (job := JOBS["summaries"]._replace(error_rate=0.4)).prepare(project)
    receipt = project.run(items(400), *TEMPLATE, "--rubric", "Nothing is made up.", "--quality", "0.9").json
    judging = [seen for seen in fake_provider.seen if is_judging(seen)]
    assert all("Nothing is made up." in seen.system for seen in judging)
    assert {seen.prompt.index("In short") < seen.prompt.index("To sum up") for seen in judging} == {True, False}
    assert (receipt["spend_usd"]["judge"] > 0, job.quality(project.lines()) > 0.85) == (True, True)


@pytest.mark.parametrize("honest", [True, False])
def test_a_cheaper_judge_takes_over_only_if_it_agrees_with_the_reference(project, fake_provider, honest):
    (job := JOBS["summaries"]._replace(error_rate=0.3)).prepare(project, judge="middle")
    lenient = lambda seen: is_judging(seen) and seen.model == "middle-1" and not honest  # noqa: E731
    fake_provider.respond = lambda seen: Say("tie") if lenient(seen) else job.respond(seen)
    project.run(items(150), *TEMPLATE, "--sample", "150")
    fake_provider.seen.clear()
    project.run(items(60, start=150), *TEMPLATE, "--sample", "60")
    by_reference = sum(is_judging(seen) and seen.model == "large-1" for seen in fake_provider.seen)
    by_middle = sum(is_judging(seen) and seen.model == "middle-1" for seen in fake_provider.seen)
    assert (by_reference < by_middle / 2) == honest


def test_learning_survives_white_space_and_with_a_job_any_edit(project):
    (job := JOBS["tagging"]).prepare(project)

    def starts_from_earlier_work(template, *options):
        said = project.run(items(30), "--template", template, *job.options, *options).err
        assert ("starts from what earlier work" in said) != ("starts from nothing" in said)
        return "starts from what earlier work" in said

    assert not starts_from_earlier_work("Tag this. {text}")
    assert starts_from_earlier_work("Tag  this.\n{text} ")
    assert not starts_from_earlier_work("Tag that. {text}", "--job", "tags")
    assert starts_from_earlier_work("Give tags. {text}", "--job", "Tags")


def test_a_second_night_costs_less_and_a_model_that_turns_bad_cannot_hide_behind_it(project):
    (job := JOBS["tagging"]._replace(error_rate=0)).prepare(project)
    options = (*TEMPLATE, *job.options, "--quality", "0.9")
    first, second = (project.run(items(500, start), *options).json for start in (0, 500))
    assert share(second) < share(first)
    (job := job._replace(error_rate=0.6)).prepare(project)
    project.run(items(500, start=1000), *options)
    assert job.quality(project.lines()) >= 0.86


def test_a_dry_runs_range_holds_the_bill_and_narrows_once_the_work_is_known(project):
    (job := JOBS["reasoning"]._replace(error_rate=0.5, output_tokens=2000)).prepare(project)
    widths = []
    for start in (0, 100):
        command = (items(100, start), *TEMPLATE, *job.options)
        guess = project.run(*command, "--dry-run").json
        assert guess["low_cost_usd"] < project.run(*command).json["cost_usd"] < guess["high_cost_usd"]
        widths.append(guess["high_cost_usd"] - guess["low_cost_usd"])
    assert widths[1] < widths[0]


def replayed(project, outcomes, *options, status=0, **row):
    rows = [{"prompt": f"Row {n}", "outcomes": outcomes(n), **row} for n in range(300)]
    prices = {name: {"input_per_mtok": price, "output_per_mtok": price} for name, price in (("cheap", 1), ("best", 10))}
    files = (project.write("t.jsonl", rows), "--prices", project.write("p.json", json.dumps(prices)))
    return project.shunter("replay", *files, "--no-curve", "--orders", "1", *options, status=status)


@pytest.mark.parametrize("signal", ["labels", "agreement"])
@pytest.mark.parametrize(("options", "quality"), [((), 0), (("--measure", "fields"), 0.5), (("--compare", "a"), 1)])
def test_replay_scores_json_as_a_batch_would(project, signal, options, quality):
    outcomes = {
        "cheap": {"score": 0.5, "output_tokens": 9, "answer": '{"a": 1.0, "b": 3}'},
        "best": {"score": 1, "output_tokens": 9, "answer": '{"b": 2, "a": 1}'},
    }
    result = replayed(project, lambda n: outcomes, "--json", "--signal", signal, *options, expected='{"a": 1, "b": 2}')
    assert result.json["models"]["cheap"]["quality"] == pytest.approx(quality)


def test_replay_judges_free_text_by_its_recorded_scores_and_pays_for_that(project):
    def outcomes(n):
        scores = {"cheap": int(n % 4 > 0), "best": 1}
        return {m: {"score": s, "output_tokens": 9, "reply": f"{m} says " * 9} for m, s in scores.items()}

    options = ("--signal", "agreement", "--quality", "0.5")
    judged, labelled = (replayed(project, outcomes, "--json", *options[start:]).json for start in (0, 2))
    assert judged["models"]["cheap"]["quality"] == pytest.approx(0.75)
    assert judged["cost"] > 1.5 * labelled["cost"]
    assert "That judge is perfect" in replayed(project, outcomes, *options).out
