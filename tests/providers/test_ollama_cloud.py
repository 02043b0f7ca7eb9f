import pytest

from shunter import ConfigError
from shunter.config.models import UnpricedError, complete
from shunter.config.rules import load_rules
from shunter.config.schema import ModelSection

PRICES = {"input_per_mtok": 1, "output_per_mtok": 2}
every_cloud_model = pytest.mark.parametrize(
    "settings",
    [
        {"provider": "ollama", "model": "gpt-oss:120b-cloud"},
        {"provider": "ollama", "model": "glm-4.6:cloud"},
        {"provider": "ollama", "model": "gpt-oss:120b", "base_url": "https://ollama.com/v1"},
        {"provider": "openai", "model": "kimi-k2:1t-Cloud", "base_url": "http://localhost:11434/v1"},
        {"provider": "anthropic", "model": "glm-4.6:cloud", "base_url": "http://localhost:11434"},
        {"provider": "ollama", "model": "gpt-oss:20b", "endpoints": [{}, {"model": "gpt-oss:20b-cloud"}]},
    ],
)


def model(**settings):
    return complete("mine", ModelSection(**settings), [])


@every_cloud_model
def test_a_model_in_ollamas_cloud_is_not_local(settings):
    assert model(**settings, **PRICES).groups == {"cloud"}
    with pytest.raises(ConfigError, match="Ollama's cloud"):
        model(**settings, **PRICES, groups=["local"])


@every_cloud_model
def test_a_model_in_ollamas_cloud_is_not_taken_to_be_free(settings):
    with pytest.raises(UnpricedError):
        model(**settings)


def test_a_rule_guards_against_a_cloud_model_that_has_a_group_of_its_own(tmp_path):
    (tmp_path / "rules.yml").write_text("rules: [{route: local, keywords: [salary]}]")
    hosted = model(provider="ollama", model="glm-4.6:cloud", groups=["clever"], **PRICES)
    rules = load_rules(tmp_path / "rules.yml", {"here": model(provider="ollama", model="glm-4.6"), "hosted": hosted})
    assert rules.match_local(["Her salary"])


def test_a_local_model_may_have_cloud_in_its_name():
    assert model(provider="ollama", model="cloud-classifier:7b").groups == {"local"}


@pytest.mark.parametrize(("name", "group"), [("gpt-6-luna", "cloud"), ("openai/gpt-oss-20b", "local")])
def test_a_gateway_on_this_machine_to_a_hosted_model_is_not_local(name, group):
    assert model(provider="openai", model=name, base_url="http://localhost:4000/v1", **PRICES).groups == {group}
