"""Feedback on answers, one at a time or from a file, and the export of rows that need a person's judgement."""

from shunter.files.feedback import read_labels, write_disagreements
from shunter.files.source import File
from shunter.services.base import Service
from shunter.storage.records import scoring
from shunter.storage.reports import batch_reports, results
from shunter.tasks.errors import InputError
from shunter.tasks.feedback import feedback_score
from shunter.tasks.ids import number_of, task_id
from shunter.tasks.model import STUDENT_NAME


class FeedbackService(Service):
    def give(self, task: str, outcome: str | None, rating: int | None) -> None:
        number, score = number_of("task", task), feedback_score(outcome, rating)
        with self._database.write() as connection:
            if not scoring.rescore(connection, number, score=score):
                state = results.result(connection, number).state
                raise InputError(f"{task_id(number)} has no answer to judge; it is {state}.")

    def give_from_file(self, file: File) -> int:
        """Store the feedback in a file, all or nothing, and return how many tasks it covered."""
        labels, field = read_labels(file), self._config.answer_field
        with self._database.write() as connection:
            for label in sorted(labels, key=lambda label: label.task):
                comparison = scoring.comparison_of(connection, label.task).or_field(field)
                try:
                    has_answer = scoring.rescore(
                        connection,
                        label.task,
                        comparison=comparison,
                        score=label.score,
                        expected=label.expected,
                        corrects=label.expected is not None,
                    )
                except InputError as error:
                    raise InputError(f"{label.place}: {error}") from None
                if not has_answer:
                    raise InputError(f"{label.place}: {task_id(label.task)} does not exist or has no answer to judge.")
        return len(labels)

    def write_disagreements(self, batch: str, out: File) -> int:
        self._deployment.reports.check_destination(batch, out)
        number = number_of("batch", batch)
        with self._database.read() as connection:
            models = list(batch_reports.models_asked(connection, number))
            if batch_reports.find(connection, number).student:
                models.append(STUDENT_NAME)
        return write_disagreements(out, models, scoring.disagreements(self._database, number))
