"""One kind of work: its evidence, and the account and pace of each of its batches.

Nothing that is learned here is used for another kind of work.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from shunter.routing.learning import pacing
from shunter.routing.learning.evidence import FEATURES, Arm, Evidence, Trace
from shunter.routing.learning.forecast import Forecast, Forecaster
from shunter.routing.learning.loss_tracker import Account
from shunter.routing.learning.pacing import Goal, Outlook, Pace
from shunter.routing.learning.words import Floats
from shunter.tasks.model import Model
from shunter.tasks.money import Usage
from shunter.tasks.plans.plan import Basis, exit_of
from shunter.tasks.plans.quality import loss_of, tally_of, unanswered

_SAMPLE = 200
_PAIRED_MODELS = 4
_ACCOUNTS_KEPT = 100


class Work:
    def __init__(self, top: str, basis: Basis) -> None:
        self.basis = basis
        self.evidence = Evidence(top)
        self.accounts: dict[int, Account] = {}
        """By batch. Tasks outside any batch share the number 0."""
        self.paces: dict[int, Pace] = {}
        self.recent = np.zeros((0, 1, FEATURES))
        """The features of the latest tasks, which stand for those to come."""
        self.recent_tokens = np.zeros(0)
        self.top_bills = np.zeros(2)
        self._models: Mapping[str, Model] = {}
        self._forecaster: Forecaster | None = None

    def use(self, models: Mapping[str, Model]) -> None:
        """Set the models that may be asked, at their present prices. New ones start with no evidence."""
        if models == self._models:
            return
        self._models, self._forecaster = models, None
        by_price = sorted(models.values(), key=lambda model: model.prices.input + model.prices.output)
        for model in by_price:
            self.evidence.admit(model.name, gives_confidence=model.logprobs)
        if self.basis != "unmeasured":
            self.evidence.pair_up(
                [model.name for model in by_price if model.name != self.evidence.top][:_PAIRED_MODELS]
            )
        blank = np.zeros((len(self.recent), len(self.evidence.models) - self.recent.shape[1], FEATURES))
        blank[:, :, :2] = self.recent[:, :1, :2]
        self.recent = np.concatenate([self.recent, blank], axis=1)
        for account in self.accounts.values():
            account.widen(len(self.evidence.heads))

    @property
    def forecaster(self) -> Forecaster:
        if self._forecaster is None:
            self._forecaster = Forecaster(self.evidence, self._models, labelled=self.basis == "labels")
        return self._forecaster

    def account(self, batch: int) -> Account:
        return self.accounts.get(batch) or Account(len(self.evidence.heads))

    def learn(self, batch: int, traces: Sequence[Trace]) -> None:
        features, signatures = self.evidence.describe([trace.sketch for trace in traces])
        tokens = np.array([trace.sketch.tokens for trace in traces], float)
        top_costs = self.forecaster.forecast(features, tokens).model_costs[:, 0]
        account = self.accounts[batch] = self.account(batch)
        for trace, described, top_cost in zip(traces, features, top_costs.tolist(), strict=True):
            self._enter(account, trace, described, top_cost)
        self.evidence.learn(traces, top_costs, features, signatures)
        for model in {model for trace in traces for model in self.evidence.drifted(trace)}:
            for each in self.accounts.values():
                each.start_afresh(self.forecaster)
            self.evidence.forget(model)
        self._forecaster = None
        self.recent = np.concatenate([self.recent, features])[-_SAMPLE:]
        self.recent_tokens = np.concatenate([self.recent_tokens, tokens])[-_SAMPLE:]
        for oldest in sorted(self.accounts.keys() - {0, batch})[:-_ACCOUNTS_KEPT]:
            del self.accounts[oldest]
            self.paces.pop(oldest, None)

    @property
    def top_cost(self) -> float:
        """Of a usual task, as the planner reckons it."""
        return float(self._sample().model_costs[:, 0].mean())

    @property
    def billing(self) -> float:
        """What the top has billed, relative to that reckoning, which goes by estimated tokens."""
        return float((self.top_bills[0] + 1) / (self.top_bills[1] + 1))

    def outlook(self, batch: int, goal: Goal) -> Outlook:
        return pacing.set_prices(self.forecaster, self._sample(), self.account(batch), goal)

    def repace(self, batch: int, goal: Goal) -> None:
        sample, account = self._sample(), self.account(batch)
        prices = pacing.set_prices(self.forecaster, sample, account, goal).prices
        pacing.note_price(account, goal, prices, float(sample.model_costs[:, 0].mean()))
        self.paces[batch] = Pace(
            prices,
            pacing.set_shadows(
                self.evidence, self.forecaster, sample, prices, account, goal, labelled=self.basis == "labels"
            ),
        )

    def _sample(self) -> Forecast:
        return self.forecaster.forecast(self.recent, self.recent_tokens)

    def _enter(self, account: Account, trace: Trace, features: Floats, top_cost: float) -> None:
        plan, tries = trace.plan, trace.tries
        top = tries.get(plan.top)
        if unanswered(plan, tries):
            return
        account.tally = account.tally.plus(tally_of(plan, tries))
        if trace.before is None:
            if top and top.output_tokens is not None:
                usage = Usage(trace.sketch.tokens, top.output_tokens)
                self.top_bills += (
                    top.cost,
                    self._models[plan.top].prices.cost(usage) if plan.top in self._models else top.cost,
                )
            account.unmeasurable += not plan.measurable
            account.saved += (top.cost if top else top_cost) - sum(own.cost for own in tries.values())
        else:
            account.tally = account.tally.plus(tally_of(plan, trace.before), -1)
        name = exit_of(plan.rungs, plan.gate, tries) or ""
        head = self.evidence.heads.get((Arm(plan.rungs, plan.gate), name))
        if head is None or plan.basis == "unmeasured":
            return
        taken, served = plan.exits[name], plan.rungs[-1]
        loss = loss_of(plan, tries, served)
        if trace.before is not None:
            if loss is not None and (earlier := loss_of(plan, trace.before, served)) is not None:
                account.revise(head, name, taken, loss - earlier)
            return
        score = tries[served].score if self.basis == "labels" else 1
        if score is None:
            score = (taken.loss - taken.base) / taken.slope if taken.slope else 1
        described = np.append(features[self.evidence.models.index(served)], score - 1)
        account.note(head, name, taken, described, stayed=not top or top.answer is None, loss=loss)
