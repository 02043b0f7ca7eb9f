"""The dashboard's pages, and the forms on them."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from shunter.routing.profiles import Mean
from shunter.services.operations import Counts
from shunter.services.uploads import in_chunks
from shunter.tasks.errors import InputError
from shunter.tasks.ids import batch_id, is_task, number_of, task_id
from shunter.tasks.money import to_usd
from shunter.tasks.outcome import Ending
from shunter.web.context import AppStateDep, operator
from shunter.web.guard import COOKIE
from shunter.web.operations import MODES
from shunter.web.pages import render
from shunter.web.plot import plot

router = APIRouter(dependencies=[Depends(operator)])
public = APIRouter()

_BATCHES, _INTERACTIVE_TASKS, _ROWS = 10, 8, 15
_SIGNED_IN_S = 14 * 86_400

Field = Annotated[str, Form()]


@router.get("/")
def overview(request: Request, state: AppStateDep, before: str | None = None) -> Response:
    batches = state.overview.batches(before, _BATCHES + 1)
    counted = state.overview.receipts(batches[:_BATCHES])
    return render(
        request,
        "overview.html",
        batches=batches[:_BATCHES],
        older=batches[_BATCHES - 1].batch if len(batches) > _BATCHES else None,
        first_page=before is None,
        why=state.deployment.reports.blockers(),
        config_refusal=state.deployment.config_refusal,
        interactive=state.overview.interactive_tasks(_INTERACTIVE_TASKS),
        spent=to_usd(round(sum(n for key, n in state.operations.counts().items() if key[0] == "spend"))),
        counted=counted,
        left_s=state.overview.seconds_left(batches[0], counted.get(batches[0].batch)) if batches else None,
    )


@router.get("/find")
def find(name: str) -> Response:
    if is_task(name):
        return _redirect(f"/tasks/{task_id(number_of('task', name))}")
    return _redirect(f"/batches/{batch_id(number_of('batch', name))}")


@router.get("/batches/{name}")
def batch(
    name: str, request: Request, state: AppStateDep, start: Annotated[int, Query(ge=0, lt=2**31 - 100)] = 0
) -> Response:
    found = state.overview.batch(name)
    rows, why = state.overview.rows(found, start, _ROWS), state.deployment.reports.blockers(name)
    counted = state.overview.receipts([found]).get(found.batch)
    left_s = state.overview.seconds_left(found, counted)
    return render(
        request, "batch.html", batch=found, counted=counted, left_s=left_s, rows=rows, start=start, step=_ROWS, why=why
    )


@router.post("/batches/{name}/{action}")
def control_batch(name: str, action: Literal["retry", "cancel"], state: AppStateDep, budget: Field = "") -> Response:
    name = state.overview.batch(name).batch
    if action == "cancel":
        state.deployment.control.cancel(name)
    else:
        state.deployment.control.retry(name, {"budget": budget.strip() or None}, None)
    state.overview.forget(name)
    return _redirect(f"/batches/{name}")


@router.get("/batches/{name}/results.{suffix}")
def download(name: str, suffix: Literal["csv", "jsonl"], state: AppStateDep) -> Response:
    name = state.overview.batch(name).batch
    lines = in_chunks(state.deployment.reports.lines(name))

    def table() -> Iterator[bytes]:
        with tempfile.TemporaryDirectory(prefix="shunter-") as folder:
            state.deployment.reports.write(name, path := Path(folder, "results.csv"))
            with path.open("rb") as file:
                yield from in_chunks(file)

    headers = {"content-disposition": f'attachment; filename="{name}.{suffix}"'}
    return StreamingResponse(
        table() if suffix == "csv" else lines, headers=headers, media_type="application/octet-stream"
    )


@router.get("/models")
def models(request: Request, state: AppStateDep) -> Response:
    config, snapshot = state.deployment.config, state.deployment.routing.profiles()
    pools, counts = state.operations.pools(), state.operations.counts()
    profiles = {name: snapshot.profile(name) for name in config.models}
    scored = {name: profile.quality for name, profile in profiles.items()}
    agreed = {name: profile.agreement for name, profile in profiles.items()}
    by_scores = _overall(scored.values()).count > _overall(agreed.values()).count
    means = {name: _overall([some]).value for name, some in (scored if by_scores else agreed).items()}
    if not by_scores and any(mean is not None for mean in means.values()):
        means[config.reference] = 1
    costs = {name: _cost_of_1000(counts, name) for name in config.models}
    return render(
        request,
        "models.html",
        pools=pools,
        config=config,
        config_refusal=state.deployment.config_refusal,
        profiles=profiles,
        costs=costs,
        by_scores=by_scores,
        categories=sorted({category for some in (*scored.values(), *agreed.values()) for category in some}),
        plot=plot(
            {n: (cost, mean) for n, cost in costs.items() if cost is not None and (mean := means[n]) is not None}
        ),
    )


@router.post("/models")
def control_model(
    state: AppStateDep,
    model: Field,
    action: Annotated[Literal["scale", "pause", "drain", "resume"], Form()],
    size: Field = "",
) -> Response:
    if action != "scale":
        state.operations.set_mode(model, MODES[action])
    elif re.fullmatch(r"\s*[0-9]{0,9}\s*", size):
        state.operations.scale(model, int(size) if size.strip() else None)
    else:
        raise InputError("A pool's size is a whole number, or empty to go by the config.")
    return _redirect("/models")


@router.get("/tasks/{name}")
def task(name: str, request: Request, state: AppStateDep) -> Response:
    explanation = state.deployment.tasks.explanation(name)
    asked, part_of = state.overview.request(name)
    return render(request, "task.html", explanation=explanation, asked=asked, part_of=part_of)


@router.post("/tasks/{name}")
def control_task(
    name: str,
    state: AppStateDep,
    action: Annotated[Literal["success", "corrected", "failed", "cancel", "retry"], Form()],
) -> Response:
    name = task_id(number_of("task", name))
    if action == "cancel":
        state.deployment.control.cancel(name)
    elif action == "retry":
        state.deployment.control.retry(name, {}, None)
    else:
        state.deployment.feedback.give(name, action, None)
    return _redirect(f"/tasks/{name}")


@public.get("/login")
def login_form(request: Request, then: str = "/") -> Response:
    return render(request, "login.html", then=then, wrong=False)


@public.post("/login")
def login(request: Request, state: AppStateDep, key: Field = "", then: Field = "/") -> Response:
    found = state.operations.identify(key.strip())
    if not found or not found.operator:
        return render(request, "login.html", 403, then=then, wrong=True)
    reply = _redirect(then if re.fullmatch(r"(/\w+)+", then, re.ASCII) else "/")
    if found.id is not None:
        reply.set_cookie(
            COOKIE, key.strip(), _SIGNED_IN_S, httponly=True, samesite="lax", secure=request.url.scheme == "https"
        )
    return reply


@public.post("/logout")
def logout() -> Response:
    reply = _redirect("/login")
    reply.delete_cookie(COOKIE)
    return reply


@public.get("/docs")
def api_page(request: Request) -> Response:
    spec, by_tag = request.app.openapi(), dict[str, list[object]]()
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            by_tag.setdefault(operation["tags"][0], []).append((method, path, operation))
    return render(request, "api.html", by_tag=by_tag, schemas=spec["components"]["schemas"])


def _redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


def _overall(by_category: Iterable[Mapping[str, Mean]]) -> Mean:
    means = [mean for some in by_category for mean in some.values()]
    return Mean(sum(mean.count for mean in means), sum(mean.total for mean in means))


def _cost_of_1000(counts: Counts, model: str) -> float | None:
    calls = sum(n for key, n in counts.items() if key[:2] == ("outcomes", model) and key[2] != Ending.ERROR)
    spend = sum(n for key, n in counts.items() if key[:2] == ("spend", model))
    return to_usd(round(1000 * spend / calls)) if calls else None
