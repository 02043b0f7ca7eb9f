import pytest

from shunter.tasks.checks.answers import score
from shunter.tasks.money import Usage
from shunter.tasks.outcome import Ending, Reply, check_reply
from tests.support.values import request

STARS = {"type": "object", "properties": {"stars": {"type": "integer", "maximum": 5}}, "required": ["stars"]}


@pytest.mark.parametrize(
    ("asked", "text", "finish", "ending", "kept"),
    [
        ({}, "Wren", "stop", Ending.ANSWERED, "Wren"),
        ({}, "A wr", "length", Ending.CUT_OFF, "A wr"),
        ({}, None, "length", Ending.CUT_OFF, None),
        ({}, None, "stop", Ending.EMPTY, None),
        ({}, " \n", "stop", Ending.EMPTY, None),
        ({}, "Well", "content_filter", Ending.REFUSED, None),
        ({"labels": "Good,Bad"}, "**good.**", "stop", Ending.ANSWERED, "Good"),
        ({"labels": "Good,Bad"}, "Label: BAD\nbecause", "length", Ending.ANSWERED, "Bad"),
        ({"labels": "Good,Bad"}, "not good", "stop", Ending.INVALID, None),
        ({"schema": STARS}, 'Sure:\n```json\n{"stars": 4}\n```', "stop", Ending.ANSWERED, '{"stars": 4}'),
        ({"schema": STARS}, '{"stars": 9}', "stop", Ending.INVALID, None),
        ({"schema": STARS}, '{"stars": ', "length", Ending.CUT_OFF, None),
        ({"schema": {}}, '{"stars": NaN}', "stop", Ending.INVALID, None),
        ({"response_format": {"type": "json_object"}}, "[1]", "stop", Ending.INVALID, None),
    ],
)
def test_a_reply_is_an_answer_only_if_it_is_what_was_asked_for(asked, text, finish, ending, kept):
    verdict = check_reply(request(**asked), Reply(text, finish, Usage(), "m"))
    assert (verdict.ending, None if verdict.failure else verdict.reply.text) == (ending, kept)


@pytest.mark.parametrize(
    ("reply", "expected", "field", "points"),
    [
        (" PARIS. ", "Paris", None, 1),
        ("```\nParis\n```", "paris", None, 1),
        ("Not Paris", "Paris", None, 0),
        ("1,000.0", 1000, None, 1),
        ("100", "1", None, 0),
        ("-1", "1", None, 0),
        (".5", "5", None, 0),
        ("True", True, None, 1),
        ('{"why": "…", "answer": 40}', "40", "answer", 1),
        ('{"why": "40", "answer": 41}', "40", "answer", 0),
        ('{"answer": "[1,2]"}', "[1,2]", "answer", 1),
        ('{"b": "X", "a": 1}', '{"a": 1, "b": "x"}', None, 1),
        ('{"a": 1}', {"a": 2}, None, 0),
    ],
)
def test_scoring_forgives_form_but_not_content(reply, expected, field, points):
    assert score(reply, expected, field) == points
