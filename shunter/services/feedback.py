"""Feedback on answers, one at a time or from a file, and the export of rows that need a person's judgement."""

from typing import TYPE_CHECKING

from shunter.files.feedback import read_labels, write_disagreements
from shunter.files.source import File
from shunter.storage.records import scoring
from shunter.storage.reports import batch_reports, results
from shunter.tasks.checks.answers import feedback_score
from shunter.tasks.errors import InputError
from shunter.tasks.ids import number_of, task_id

if TYPE_CHECKING:
    from shunter.services.deployment import Deployment


class FeedbackService:
    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment

    def give(self, task: str, outcome: str | None, rating: int | None) -> None:
        number, score = number_of("task", task), feedback_score(outcome, rating)
        with self._deployment.database.write() as connection:
            if not scoring.rescore(connection, number, score=score):
                state = results.result(connection, number).state
                raise InputError(f"{task_id(number)} has no answer to judge; it is {state}.")

    def give_from_file(self, file: File) -> int:
        """All of the file is taken, or none of it."""
        labels, field = read_labels(file), self._deployment.config.answer_field
        with self._deployment.database.write() as connection:
            for label in sorted(labels, key=lambda label: label.task):
                if not scoring.rescore(
                    connection, label.task, score=label.score, expected=label.expected, answer_field=field
                ):
                    raise InputError(f"{label.place}: {task_id(label.task)} does not exist or has no answer to judge.")
        return len(labels)

    def write_disagreements(self, batch: str, out: File) -> int:
        self._deployment.reports.check_destination(batch, out)
        number = number_of("batch", batch)
        with self._deployment.database.read() as connection:
            models = batch_reports.models_asked(connection, number)
        return write_disagreements(out, models, scoring.disagreements(self._deployment.database, number))
