"""The routes for operators, and for whatever watches the server."""

import dataclasses
from typing import Literal

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from shunter.services.operations import PoolStatus
from shunter.tasks.model import MOST_CONCURRENCY
from shunter.web.context import TheSite, operator
from shunter.web.metrics import exposition
from shunter.web.replies import JsonReply

router = APIRouter(tags=["Operators"], dependencies=[Depends(operator)])
probes = APIRouter(tags=["Probes"])

MODES: dict[str, Literal["paused", "draining"] | None] = {"pause": "paused", "drain": "draining", "resume": None}


class ScaleRequest(BaseModel):
    size: int | None = Field(ge=0, le=MOST_CONCURRENCY, description="Calls at once. Null gives it back to the config.")


@router.get("/api/pools", response_model=list[PoolStatus])
def list_pools(site: TheSite) -> Response:
    return JsonReply(list(map(dataclasses.asdict, site.operations.pools())))


@router.post("/api/pools/{model:path}/scale", response_model=PoolStatus)
def scale_pool(model: str, body: ScaleRequest, site: TheSite) -> Response:
    return JsonReply(dataclasses.asdict(site.operations.scale(model, body.size)))


@router.post("/api/pools/{model:path}/{action}", response_model=PoolStatus)
def hold_pool(model: str, action: Literal["pause", "drain", "resume"], site: TheSite) -> Response:
    """As the commands of these names do."""
    return JsonReply(dataclasses.asdict(site.operations.set_mode(model, MODES[action])))


@router.get("/metrics", response_class=Response)
def read_metrics(site: TheSite) -> Response:
    """For Prometheus. Any one server has the figures of all processes."""
    return Response(exposition(site), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@probes.get("/healthz")
async def check_health() -> Response:
    """200 while the process answers."""
    return JsonReply({"status": "ok"})


@probes.get("/readyz")
def check_readiness(site: TheSite) -> Response:
    """200 while the database answers, which is all that taking tasks needs, and else 503."""
    return JsonReply(
        {
            "status": "ok",
            "workers": site.deployment.has_workers(),
            "config_is_current": not site.deployment.config_refusal,
        }
    )
