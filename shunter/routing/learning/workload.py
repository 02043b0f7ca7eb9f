"""One workload: its evidence, and each batch's loss tracker and pace. Nothing is shared with other workloads."""

from collections.abc import Mapping, Sequence

import numpy as np

from shunter.routing.learning import pacing
from shunter.routing.learning.evidence import FEATURES, Arm, Evidence, Observation
from shunter.routing.learning.forecast import Forecast, Forecaster
from shunter.routing.learning.judges import JudgeRecord
from shunter.routing.learning.loss_tracker import LossTracker
from shunter.routing.learning.pacing import Goal, Outlook, Pace
from shunter.routing.learning.words import Floats
from shunter.tasks.model import Model
from shunter.tasks.money import Usage
from shunter.tasks.plans.plan import Basis, exit_of
from shunter.tasks.plans.quality import estimate_quality, loss_of, unanswered

_RECENT_TASKS = 200
_PAIRED_MODELS = 4
_TRACKERS_KEPT = 100
_FEW_REPLIES = 10
_EARLIER_COMPARISONS = 60


class Workload:
    def __init__(self, reference: str, basis: Basis) -> None:
        self.basis = basis
        self.evidence = Evidence(reference)
        self.trackers: dict[int, LossTracker] = {}
        """By batch. Tasks outside any batch share the number 0."""
        self.paces: dict[int, Pace] = {}
        self.judge_records: dict[str, JudgeRecord] = {}
        self.recent = np.zeros((0, 1, FEATURES))
        """The features of the latest tasks, which stand for those to come."""
        self.recent_tokens = np.zeros(0)
        self.reference_bills = np.zeros(2)
        """What the reference has billed, and what the same calls would cost by their estimated input tokens."""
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
            cheap = [model.name for model in by_price if model.name != self.evidence.reference]
            self.evidence.add_pairs(cheap[:_PAIRED_MODELS])
        blank = np.zeros((len(self.recent), len(self.evidence.models) - self.recent.shape[1], FEATURES))
        blank[:, :, :2] = self.recent[:, :1, :2]
        self.recent = np.concatenate([self.recent, blank], axis=1)
        for tracker in self.trackers.values():
            tracker.widen(len(self.evidence.heads))

    @property
    def forecaster(self) -> Forecaster:
        if self._forecaster is None:
            self._forecaster = Forecaster(self.evidence, self._models, labelled=self.basis == "labels")
        return self._forecaster

    def tracker(self, batch: int) -> LossTracker:
        return self.trackers.get(batch) or LossTracker(len(self.evidence.heads))

    def learn(self, batch: int, observations: Sequence[Observation]) -> None:
        features, signatures = self.evidence.describe([observation.sketch for observation in observations])
        tokens = np.array([observation.sketch.tokens for observation in observations], float)
        reference_costs = self.forecaster.forecast(features, tokens).model_costs[:, 0]
        if batch and batch not in self.trackers:
            # The template or a model may have changed since the last batch, so its audits must be able to win.
            self.evidence.loosen(_EARLIER_COMPARISONS)
        tracker = self.trackers[batch] = self.tracker(batch)
        for n, observation in enumerate(observations):
            self._track(tracker, observation, features[n], reference_costs.item(n))
            self.note_verdicts(observation)
        self.evidence.learn(observations, reference_costs, features, signatures)
        for model in {model for observation in observations for model in self.evidence.drifted(observation)}:
            for affected in self.trackers.values():
                affected.restart(self.forecaster)
            self.evidence.forget(model)
        self._forecaster = None
        self.recent = np.concatenate([self.recent, features])[-_RECENT_TASKS:]
        self.recent_tokens = np.concatenate([self.recent_tokens, tokens])[-_RECENT_TASKS:]
        for oldest in sorted(self.trackers.keys() - {0, batch})[:-_TRACKERS_KEPT]:
            del self.trackers[oldest]
            self.paces.pop(oldest, None)

    def note_verdicts(self, observation: Observation) -> None:
        """Check a cheaper judge against the reference, where both have given a verdict."""
        if (judge := observation.plan.trial_judge) and observation.before is None:
            for each in observation.summaries.values():
                if each.judged is not None and each.judged_on_trial is not None and each.judged_on_trial >= 0:
                    record = self.judge_records.get(judge, JudgeRecord())
                    self.judge_records[judge] = record.noting(each.judged, each.judged_on_trial)

    @property
    def reference_cost(self) -> float:
        """The forecast cost of a typical task on the reference."""
        return float(self._sample().model_costs[:, 0].mean())

    @property
    def reference_tokens(self) -> float | None:
        """The mean length of the reference's replies, or None if there have been too few."""
        lengths = self.evidence.lengths
        return float(lengths.xy[0, 0, 0] / lengths.xx[0, 0, 0]) if lengths.xx[0, 0, 0] >= _FEW_REPLIES else None

    @property
    def billing(self) -> float:
        """The ratio of what the reference has billed to what estimated tokens predict."""
        return float((self.reference_bills[0] + 1) / (self.reference_bills[1] + 1))

    def outlook(self, batch: int, goal: Goal) -> Outlook:
        return pacing.set_penalties(self.forecaster, self._sample(), self.tracker(batch), goal)

    def repace(self, batch: int, goal: Goal) -> None:
        """Set a batch's penalties and shadows from the current evidence."""
        sample, tracker = self._sample(), self.tracker(batch)
        penalties = pacing.set_penalties(self.forecaster, sample, tracker, goal).penalties
        pacing.note_penalty(tracker, goal, penalties, float(sample.model_costs[:, 0].mean()))
        labelled = self.basis == "labels"
        shadows = pacing.set_shadows(
            self.evidence, self.forecaster, sample, penalties, tracker, goal, labelled=labelled
        )
        self.paces[batch] = Pace(penalties, shadows)

    def _sample(self) -> Forecast:
        return self.forecaster.forecast(self.recent, self.recent_tokens)

    def _track(self, tracker: LossTracker, observation: Observation, features: Floats, reference_cost: float) -> None:
        plan, summaries = observation.plan, observation.summaries
        reference = summaries.get(plan.reference)
        if unanswered(plan, summaries):
            return
        tracker.quality_estimate = tracker.quality_estimate.plus(estimate_quality(plan, summaries))
        if observation.before is None:
            if reference and reference.output_tokens is not None:
                usage = Usage(observation.sketch.tokens, reference.output_tokens)
                model = self._models.get(plan.reference)
                self.reference_bills += (reference.cost, model.prices.cost(usage) if model else reference.cost)
            if not plan.measurable:
                tracker.unmeasurable += 1
            spent = sum(summary.cost for summary in summaries.values())
            tracker.saved += (reference.cost if reference else reference_cost) - spent
        else:
            tracker.quality_estimate = tracker.quality_estimate.plus(estimate_quality(plan, observation.before), -1)
        name = exit_of(plan.stages, plan.gate, summaries) or ""
        head = self.evidence.heads.get((Arm(plan.stages, plan.gate), name))
        if head is None or plan.basis == "unmeasured":
            return
        taken, served = plan.exits[name], plan.stages[-1]
        loss = loss_of(plan, summaries, served)
        if observation.before is not None:
            if loss is not None and (earlier := loss_of(plan, observation.before, served)) is not None:
                tracker.revise(head, name, taken, loss - earlier)
            return
        score = summaries[served].score if self.basis == "labels" else 1
        if score is None:
            score = (taken.loss - taken.base) / taken.slope if taken.slope else 1
        task_features = np.append(features[self.evidence.models.index(served)], score - 1)
        tracker.note(head, name, taken, task_features, stayed=not reference or reference.answer is None, loss=loss)
