import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml

import shunter
from shunter.config.loading import load_config
from shunter.config.rules import RulesFile
from shunter.config.schema import (
    ConfigFile,
    ModelSection,
    RoutingSection,
    ServerSection,
    StrategiesSection,
    ToolSection,
    WebhooksSection,
)
from shunter.tasks.options import parameters
from shunter.tasks.plans.approach import STRATEGIES
from tests.fake_provider.server import Say, calling

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text()


def block(name, language):
    return re.search(rf"```{language}\n(.*?)```", page(name), re.DOTALL)[1]


def test_the_command_reference_is_current():
    assert page("cli.md") == runpy.run_path(str(ROOT / "scripts/cli_reference.py"))["render"]()


def test_the_example_rows_run(project):
    assert project.run(block("batches.md", "jsonl")).json["succeeded"] == 3


def test_the_example_config_loads(project):
    project.write("shunter.yaml", block("configuration.md", "yaml"))
    assert load_config(project.folder / "shunter.yaml").reference == "sonnet"


def test_the_example_rules_load(project):
    project.write("rules.yml", block("routing.md", "yaml"))
    project.write("shunter.yaml", block("configuration.md", "yaml") + "  rules: rules.yml\n")
    assert load_config(project.folder / "shunter.yaml").policy.rules.keywords[0].route == "local"


def test_the_python_example_runs(project):
    project.executable = [sys.executable, project.write("example.py", block("python.md", "python"))]
    assert project.shunter().out.splitlines()[-1] == "b re: Sum up in a word: Lovely."


def test_the_tool_example_runs(project, fake_provider):
    def respond(seen):
        return Say(seen.results[0]) if seen.results else calling(("stock", {"sku": "A-17"}))

    fake_provider.respond = respond
    project.write("shop.py", block("tools.md", "python").replace("    return", "    print(sku)\n    return"))
    project.configure(**yaml.safe_load(block("tools.md", "yaml")))
    assert project.shunter("chat", "--tools", "stock", stdin=b"Is A-17 in stock?").out == '{"sku":"A-17","left":3}\n'


@pytest.mark.parametrize(
    ("name", "surface"),
    [
        ("configuration.md", [*ConfigFile.model_fields, *ModelSection.model_fields, *RoutingSection.model_fields]),
        ("strategies.md", [*StrategiesSection.model_fields, *STRATEGIES]),
        ("http.md", [*ServerSection.model_fields, *WebhooksSection.model_fields]),
        ("tools.md", [*ToolSection.model_fields]),
        ("routing.md", [*RulesFile.model_fields]),
        ("batches.md", [*parameters.REQUEST, *parameters.BOOKKEEPING, *shunter.Receipt.__slots__]),
        ("python.md", [*shunter.__all__, *(name for name in vars(shunter.Client) if name[0] != "_")]),
    ],
)
def test_the_public_surface_is_listed(name, surface):
    assert [word for word in surface if not re.search(rf"\b{word}\b", page(name))] == []


def test_links_lead_somewhere():
    for source in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = (source.parent / (path or source.name)).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", target, re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
