"""What routes are given: the installation, and the view of it that the request's key has."""

import re
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.security import HTTPBearer

from shunter.services import Deployment
from shunter.services.dashboard import Overview
from shunter.services.operations import Operations
from shunter.services.tenancy import Tenant
from shunter.services.uploads import Memo, Uploads
from shunter.services.watcher import Watcher
from shunter.tasks.options.permissions import ApiKey
from shunter.web.replies import RefusedError

# It only tells the OpenAPI page. The gate has read the key before any route runs.
_BEARER = HTTPBearer(auto_error=False, description="A key from 'shunter keys create'. None is needed until one exists.")


class Site:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.operations, self.overview = deployment, Operations(deployment), Overview(deployment)
        self.watcher, self.memo = Watcher(deployment), Memo()


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


async def _key(request: Request, _: Annotated[object, Depends(_BEARER)]) -> ApiKey:
    key: ApiKey = request.state.key
    return key


async def operator(key: Annotated[ApiKey, Depends(_key)]) -> None:
    if not key.operator:
        raise RefusedError(403, "operator_only", "This needs an operator's key.")


TheSite = Annotated[Site, Depends(_site)]


async def _tenant(site: TheSite, key: Annotated[ApiKey, Depends(_key)]) -> Tenant:
    return Tenant(site.deployment, key)


async def _uploads(site: TheSite, key: Annotated[ApiKey, Depends(_key)]) -> Uploads:
    return Uploads(site.deployment, key, site.memo)


async def _trace(request: Request) -> str | None:
    given = request.headers.get("traceparent", "")
    return given if re.fullmatch(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}", given) else None


TheTenant = Annotated[Tenant, Depends(_tenant)]
TheUploads = Annotated[Uploads, Depends(_uploads)]
Observation = Annotated[str | None, Depends(_trace)]
IdempotencyKey = Annotated[str | None, Header(description="The same key again returns what the first request made.")]
