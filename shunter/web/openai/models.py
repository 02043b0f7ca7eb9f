"""OpenAI's list of models."""

from fastapi import APIRouter, Response

from shunter.tasks.errors import UnknownModelError, quoted
from shunter.tasks.model import AUTO
from shunter.tasks.text import Json
from shunter.web.context import AppState, AppStateDep
from shunter.web.replies import JsonReply, listing

router = APIRouter()


@router.get("/models")
def list_models(state: AppStateDep) -> Response:
    """`auto`, each configured model, and each group."""
    models = _models(state)
    return listing(models, len(models))


@router.get("/models/{name:path}")
def retrieve_model(name: str, state: AppStateDep) -> Response:
    for model in _models(state):
        if model["id"] == name:
            return JsonReply(model)
    raise UnknownModelError(f"The model {quoted(name)} is not configured.")


def _models(state: AppState) -> list[Json]:
    models = state.deployment.config.models
    owners = {AUTO: "shunter"} | {name: model.provider for name, model in models.items()}
    owners |= {group: "shunter" for model in models.values() for group in sorted(model.groups) if group not in owners}
    return [{"id": name, "object": "model", "created": 0, "owned_by": owner} for name, owner in owners.items()]
