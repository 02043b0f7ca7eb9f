import pytest

from shunter import ConfigError
from shunter.config.rules import load_rules
from shunter.routing.contents import texts_of
from shunter.routing.features import extract
from tests.support.values import MODELS, model, request, with_image

ROUTES = MODELS | {
    name: model(name, groups=frozenset({"local"})) for name in ("long", "media", "many", "ask", "deep", "cjk")
}
RULES = """
long_input_chars: 300
long_input_route: long
rules:
  - {route: LOCAL, keywords: [Pay  Slip]}
  - {route: large, keywords: [ping, python], match: word}
  - {route: small, keywords: [slip, python]}
send_unreadable_files: true
short_input_chars: 10
short_input_route: small
has_media_route: media
many_messages_count: 3
many_messages_route: many
many_questions_route: ask
complexity_route: deep
script_routes: {CJK: cjk}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "rules.yml").write_text(text)
        return load_rules(tmp_path / "rules.yml", ROUTES)

    return load


@pytest.mark.parametrize(
    ("fields", "route"),
    [
        ({"prompt": "My pay slip " + "x" * 300}, "local"),
        ({"prompt": "My python " + "x" * 300}, "long"),
        ({"prompt": "Ping me my pay\u200b s\u00adlip"}, "local"),
        ({"prompt": 'Read {"note": "P\\u0061y\\nslip"} for me'}, "local"),
        ({"messages": with_image("x" * 300)}, "media"),
        ({"prompt": "About my ＰＡＹ\nSLIPS, please"}, "local"),
        ({"prompt": "Sum it up, please", "system": "Here is a pay slip."}, "local"),
        ({"prompt": "ping"}, "large"),
        ({"prompt": "A grouping of things"}, None),
        ({"prompt": "用python写函数"}, "large"),
        ({"prompt": "Something pythonesque"}, "small"),
        ({"prompt": "Hello"}, "small"),
        ({"messages": with_image("This?")}, "media"),
        ({"messages": [{"role": r, "content": "Some words"} for r in ("user", "assistant", "user")]}, "many"),
        ({"prompt": "Who was it? And when?"}, "ask"),
        ({"prompt": "Take it Step by step."}, "deep"),
        ({"prompt": "请介绍一下这座城市的历史文化"}, "cjk"),
    ],
)
def test_the_first_rule_that_fits_wins(load, fields, route):
    asked = request(**fields)
    rules = load(RULES)
    match = rules.match_local(texts_of(asked.preamble + asked.messages))
    match = match or rules.match(asked.preamble, asked.messages, extract(asked))
    assert (match and match.route) == route


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "rules:\n  - route: small\n    keywords: [a]\n  - route: lokal\n    keywords: [b]",
            "line 4: the model 'lokal'",
        ),
        ("rules:\n  - {route: small, keyword: [a]}", "line 2: unknown key 'keyword'"),
        ("rules:\n  - {route: small, keywords: ['']}", "line 2"),
        ("long_input_chars: 5", "go together"),
        ("short_input_route: small", "go together"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)
