"""What a receipt says of a task that was split."""

import pytest

from tests.fake_provider.team import team

pytestmark = pytest.mark.slow

ROW = {"prompt": "Audit the entire codebase for oddities", "documents": ["x = 1\n" * 3000], "strategy": "auto"}


@pytest.mark.parametrize(("model", "verdict"), [("auto", "Not measured"), ("large", "Same as large")])
def test_an_answer_that_rests_on_a_cheap_models_reading_is_not_called_the_references(
    project, client, fake_provider, model, verdict
):
    project.configure({name: project.model(name, context_window=4000) for name in ("small", "large")}, routing={})
    fake_provider.respond = team
    receipt = client.run([ROW], model=model)
    assert (receipt.models, f"Quality  {verdict}." in str(receipt)) == ({"large": 1}, True), str(receipt)
