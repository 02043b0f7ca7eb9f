"""The routes of OpenAI's API."""

from fastapi import APIRouter

from shunter.web.openai import batches, chat, embeddings, models, responses

router = APIRouter(prefix="/v1", tags=["OpenAI's API"])
for module in (chat, responses, embeddings, models, batches):
    router.include_router(module.router)
