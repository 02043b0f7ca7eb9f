"""Embeddings for a caller who waits."""

from collections.abc import Mapping, Sequence

from shunter.services.base import Service
from shunter.storage.records import embeddings
from shunter.tasks.ids import number_of
from shunter.tasks.model import find_embedder
from shunter.tasks.options.permissions import ApiKey, allowed_models
from shunter.tasks.text import Json
from shunter.tasks.vectors import most_texts


class EmbeddingService(Service):
    def calls_for(self, fields: Mapping[str, Json], key: ApiKey) -> list[dict[str, Json]]:
        """Split a request's fields into those of as few tasks as its model allows."""
        models = self._config.models
        model = find_embedder(models, fields["model"], allowed_models(models, key.models))
        size, (form, texts) = most_texts(model), fields["embed"]
        return [{**fields, "embed": (form, texts[start : start + size])} for start in range(0, len(texts), size)]

    def vectors(self, tasks: Sequence[str]) -> list[bytes]:
        with self._database.read() as connection:
            return [vector for task in tasks for vector in embeddings.of_task(connection, number_of("task", task))]
