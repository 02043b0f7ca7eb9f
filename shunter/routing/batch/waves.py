"""The batch router's one decision: given all the replies so far, which calls make up the next wave."""

import numpy as np

from shunter.routing.batch import betting, counting, pilot, sizing
from shunter.routing.batch.betting import Findings, Frame
from shunter.routing.batch.state import SAMPLE_ROWS, Ask, Audit, Batch, Progress
from shunter.routing.batch.value import Opinion, Outlook, outlook, usable_allowance
from shunter.routing.learning import risk
from shunter.routing.learning.risk import NOBODY, STUDENT, Assessment
from shunter.routing.learning.rows import NO_ANSWER, REFERENCE, Floats, Ints
from shunter.routing.learning.text import Prompts

_LONGEST_CASCADE = 3
_SHARE = 0.25
_WAVES, _STUDENT_WAVES = 2, 10
_EXTRA = 0
_WEIGHTED = 0.5
_KNOWN, _NEW, _GAIN = 0.4, 8, 0.01
_GROW=2
_SPOT=.05
DEBUG=0
_STOP=.05
_FIRST, _SFIRST, _BLOCK, _CRED = 99, 99, 0.25, 0.05
_SSHARE=.3


class Planner:
    def __init__(self, batch: Batch, progress: Progress, rng: np.random.Generator) -> None:
        self.batch, self.progress, self.rng = batch, progress, rng
        self.costs = batch.mean_costs()

    def next_wave(self) -> list[Ask]:
        batch, progress = self.batch, self.progress
        if progress.stage == "pilot":
            if len(batch.rows) >= pilot.SMALLEST_BATCH and (ask := pilot.next_asks(batch, progress.pilot_rows, progress.waves)):
                progress.waves, progress.pilot_rows = progress.waves + 1, max(progress.pilot_rows, len(ask.rows))
                return [ask]
            first = pilot.first_model(batch, progress.pilot_rows)
            progress.stage, progress.cascade = "answers", first
        if progress.stage == "answers":
            if (audit := progress.audit) and (not self.uncommitted().any() or self.hits_left() < 0):
                progress.stage = "audit"
                return self.after_audit()
            if not batch.open.any():
                progress.stage = "closed"
                return []
            if not progress.cascade and not batch.closed:
                return [Ask(np.flatnonzero(batch.open), (REFERENCE,), "answer")]
            if progress.cascade and not batch.past and len(rest := np.flatnonzero(batch.open & ~batch.rows.asked[:, progress.cascade[0]])):
                return [Ask(rest, progress.cascade[:1], "answer")]
            self.fit()
            if asks := self.cheap_wave():
                return asks
            repairs = self.repair_wave()
            if repairs and (batch.labelled or progress.repair_waves <= (_SFIRST if not progress.cascade else _FIRST)):
                return repairs
            return repairs + self.start_audit(last=not repairs)
        return self.after_audit()

    def uncommitted(self):
        free = self.batch.open
        if self.progress.audit:
            free[self.progress.audit.rows] = False
        return free

    def hits_left(self):
        audit, batch = self.progress.audit, self.batch
        drawn = audit.keys < audit.rate
        hits = (self.merits(audit.rows[drawn], audit.source[drawn], audit.answer[drawn]) < 1).sum()
        return counting.tolerated((1 - batch.quality) * batch.copies.sum(), *sizing.looks(audit.rate)[0]) - hits

    def fit(self) -> None:
        batch = self.batch
        rows, prompts = batch.rows, batch.texts(np.arange(len(batch.rows)))
        self.fitted = risk.fit(rows, prompts, self.progress.cascade, labelled=batch.labelled, closed=batch.closed)
        self.open = np.flatnonzero(self.uncommitted())
        self.now = self.fitted.assessment.take(self.open)
        self.repair_cost = batch.rates[REFERENCE, 0] * rows.tokens[self.open] + batch.rates[REFERENCE, 1] * self.now.length + 11
        self.copies = batch.copies[self.open]
        best = self.now.chance * self.now.if_right + (1 - self.now.chance) * self.now.if_wrong
        self.fixed = (1 - batch.quality) * float(np.nan_to_num(rows.merit[~batch.open, REFERENCE]) @ batch.copies[~batch.open])
        self.allowed = usable_allowance(self.fixed + (1 - batch.quality) * best @ self.copies, len(self.open))
        if self.progress.audit:
            self.allowed = (self.hits_left() + 0.5) / self.progress.audit.rate
        else:
            self.allowed /= 1 - _CRED
        self.plain = outlook(self.now, self.copies, self.repair_cost, self.allowed)

    def cheap_wave(self) -> list[Ask]:
        batch, progress, cascade = self.batch, self.progress, self.progress.cascade
        if not cascade or batch.judge_cost:
            return []
        piloted = (np.arange(len(batch.rows)) < progress.pilot_rows) & batch.rows.has_reference
        options: list[tuple[Outlook, int]] = []
        others = [m for m in range(1, len(self.costs)) if m not in cascade] if len(cascade) < _LONGEST_CASCADE else []
        for depth, model in [*enumerate(cascade), *((len(cascade), m) for m in others)][1:]:
            known = piloted & ~np.isnan(batch.rows.merit[:, [*cascade[:depth], model]]).any(axis=1)
            if known.sum() < 10:
                continue
            before, rows = self.fitted.at_depth(depth, known), batch.rows.take(known)
            merit = np.where(before.source > 0, rows.merit[np.arange(len(rows)), before.source.clip(0)], before.answer == rows.truth)
            opinion = Opinion.measured(before.answer, merit, rows.answer[:, model], rows.merit[:, model])
            here = (self.now.depth == depth) & batch.rows.usable[self.open, model]
            cost = self.costs[model] * (self.repair_cost / self.repair_cost.mean()) ** 0.7
            share = self.costs[model] / self.costs[REFERENCE]
            cost = cost * (_KNOWN + _NEW * share) * (1.5 if depth > 1 else 1)
            options.append((outlook(self.now, self.copies, self.repair_cost, self.allowed, opinion, np.where(here, cost, 1e18)), model))
        if not options:
            return []
        if DEBUG: print([(m, round(o.cost/self.plain.cost,3), o.ask.sum()) for o,m in options], (self.costs/self.costs[0]).round(3), (~np.isnan(batch.rows.merit)).sum(0))
        best, model = min(options, key=lambda option: option[0].cost)
        if best.cost > self.plain.cost - (0.002 if model in cascade[:2] or len(cascade) < 2 else _GAIN) * self.costs[REFERENCE] * len(batch.rows) or not best.ask.any():
            return []
        if model not in cascade:
            progress.cascade = (*cascade, model)
        return [Ask(self.open[best.ask], (model,), "answer")]

    def repair_wave(self) -> list[Ask]:
        batch, progress = self.batch, self.progress
        done = int((~batch.open).sum())
        order = self.ranking()
        risk = np.where(self.now.answer == NO_ANSWER, 1e6, self.now.risk * self.copies)[order]
        need = len(order) - int(np.searchsorted(np.maximum.accumulate(risk.cumsum()), self.allowed))
        size = int(min(_SHARE * need, _GROW * done + 50))
        if batch.closed and not progress.cascade:
            size = int(min(_SSHARE * need, 0.5 * done + 50))
        most = _STUDENT_WAVES if batch.closed and not progress.cascade else _WAVES + _EXTRA * batch.closed
        if batch.judge_cost or progress.repair_waves >= most or size < max(10, _STOP * done):
            return []
        progress.repair_waves += 1
        spot = self.rng.permutation(order[:-size])[: int(size * _SPOT * batch.closed * (not progress.cascade))]
        return [Ask(self.open[order[-size:]], (REFERENCE,), "repair"), Ask(self.open[spot], (REFERENCE,), "audit")]

    def ranking(self) -> Ints:
        return np.argsort(np.where(self.now.answer == NO_ANSWER, np.inf, self.now.risk * self.copies / self.repair_cost), kind="stable")

    def start_audit(self, last) -> list[Ask]:
        batch, progress = self.batch, self.progress
        order = self.ranking()
        order = order[self.now.answer[order] != NO_ANSWER]
        now, copies, cost, rows = self.now.take(order), self.copies[order], self.repair_cost[order], self.open[order]
        expected = now.chance * now.if_right + (1 - now.chance) * now.if_wrong
        variance = now.chance * now.if_right * (1 - now.if_right) + (1 - now.chance) * now.if_wrong * (1 - now.if_wrong)
        if batch.labelled:
            own = self.merits(rows, now.source, now.answer)
            expected = own * now.if_right + (1 - own) * now.if_wrong
            loss, most, least = expected - own, 1 - own, 0
        else:
            loss, most, least, variance = now.risk, np.ones(len(rows)), 1, now.risk * (1 - now.risk)
        kept, slack = ~self.plain.repair[order], 1 - batch.quality
        frame = Frame(copies, loss * copies, most * copies, variance * copies**2, slack * expected * copies, slack * least * copies)
        seen = progress.pilot_rows * float(variance[kept].sum()) / len(rows)
        old = progress.audit
        rate = old.rate if old else sizing.Sizer(frame, cost, batch.judge_cost, self.fixed, not batch.labelled).best_rate(seen)
        keys = -np.expm1(-self.rng.exponential(size=len(rows)) / copies)
        n = len(rows) if last else min(int(np.searchsorted(frame.loss.cumsum(), _BLOCK * self.allowed)), int(0.7 * kept.sum()))
        join = (lambda a, b: np.concatenate([a, b[:n]])) if old else (lambda a, b: b[:n])
        o = old or Audit(None, None, None, [None] * 6, 0, None, 0, None)
        progress.audit = Audit(join(o.rows, rows), join(o.source, now.source), join(o.answer, now.answer), Frame(*map(join, o.frame, frame)), 0, join(o.cost, cost), rate, join(o.keys, keys))
        progress.audit.allowed = self.fixed if batch.labelled else (1 - batch.quality) * batch.copies.sum() - progress.audit.frame.allowance.sum()
        if last:
            progress.stage = "audit"
        return self.audit_asks(np.flatnonzero((progress.audit.keys < rate) & batch.open[progress.audit.rows])) or [Ask(rows[:0], (0,), "audit")]

    def audit_asks(self, places: Ints) -> list[Ask]:
        audit = self.progress.audit
        return [Ask(audit.rows[places[audit.source[places] == s]], (REFERENCE,), "audit", (s,) if s > 0 else ()) for s in np.unique(audit.source[places]).tolist()]

    def merits(self, rows: Ints, source: Ints, answer: Ints) -> Floats:
        table = self.batch.rows
        return np.where(source > 0, table.merit[rows, source.clip(0)], answer == table.truth[rows])

    def after_audit(self) -> list[Ask]:
        batch, progress, audit = self.batch, self.progress, self.progress.audit
        if progress.stage != "audit":
            progress.stage = "closed"
            return []
        cut, cost, looks = 0, audit.cost, sizing.looks(audit.rate)
        for rate, alpha in looks[: audit.looks]:
            places = np.argsort(audit.keys)[: (audit.keys < rate).sum()]
            rows = audit.rows[places]
            best = batch.rows.merit[rows, REFERENCE]
            loss = (best - self.merits(rows, audit.source[places], audit.answer[places])) * batch.copies[rows]
            findings = Findings(places, loss, (1 - batch.quality) * best * batch.copies[rows])
            if batch.labelled:
                cut = max(cut, betting.largest_safe_cut(audit.frame, findings, len(places), audit.allowed, alpha))
            else:
                cut = max(cut, counting.largest_safe_cut(places[loss > 0], len(cost), audit.allowed + audit.frame.allowance.sum(), rate, alpha))
        undrawn = batch.open[audit.rows]
        if audit.looks < len(looks) and cut < len(cost):
            near = places < max(cut, 0.8 * len(cost))
            scale = (loss[near] - audit.frame.loss[places][near]).sum() / (audit.frame.variance[places][near].sum() + 2) + 1
            scales = np.maximum(0, scale) * np.exp(np.array([-1, 0, 1]) / np.sqrt(1 + np.abs(loss[near]).sum()))
            more = sizing.Sizer(audit.frame, cost, batch.judge_cost, audit.allowed, not batch.labelled).costs(looks[1], scales).mean()
            if more < cost[~undrawn].sum() + (cost * undrawn)[cut:].sum() + batch.judge_cost * len(places):
                audit.looks += 1
                return self.audit_asks(np.flatnonzero((audit.keys < looks[1].rate) & undrawn))
        progress.stage = "repairs"
        return [Ask(np.append(audit.rows[cut:][undrawn[cut:]], np.flatnonzero(self.uncommitted())), (REFERENCE,), "repair")]
