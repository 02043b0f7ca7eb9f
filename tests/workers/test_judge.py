"""What the judge of free text sees."""

import pytest

from tests.fake_provider.jobs import is_judging
from tests.fake_provider.server import Say

pytestmark = pytest.mark.slow

FILLER = "The committee met and talked about the harbour. " * 200
SOURCES = [{"prompt": f"Sum up report {n}. {FILLER} The bridge fell down. {FILLER}"} for n in range(60)]


def respond(seen):
    return Say(
        "tie" if is_judging(seen) else f"As {seen.model} reads it, the committee talked and the bridge fell down."
    )


@pytest.mark.parametrize(("window", "is_whole"), [(None, True), (100_000, True), (6000, False)])
def test_the_judge_sees_all_that_its_window_holds_and_the_receipt_says_if_that_is_not_all(
    project, client, fake_provider, window, is_whole
):
    large = project.model("large", **({"context_window": window} if window else {}))
    project.configure({"small": project.model("small"), "large": large}, routing={})
    fake_provider.respond = respond
    receipt = client.run(SOURCES, quality=0.7)
    verdicts = [seen.prompt for seen in fake_provider.seen if is_judging(seen)]
    assert {SOURCES[0]["prompt"].partition(". ")[2] in prompt for prompt in verdicts} == {is_whole}
    assert receipt.quality.judged_in_part == (0 if is_whole else len(verdicts))
    assert ("held only part of the text" in " ".join(str(receipt).split())) != is_whole
