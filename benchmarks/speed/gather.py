"""The second peer: LiteLLM's Router under `asyncio.gather`. It keeps nothing.

It sends the prompts on its standard input to the URL given, so many at once, and prints the seconds that took.
"""

import asyncio
import json
import os
import sys
import time

# Or LiteLLM would fetch its prices from the internet.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

import litellm


async def main(url, at_once):
    deployments = [{"model": f"openai/{name}", "api_base": url, "api_key": "none"} for name in ("small-1", "large-1")]
    router = litellm.Router([{"model_name": "auto", "litellm_params": each} for each in deployments])
    slots = asyncio.Semaphore(at_once)

    async def ask(prompt):
        async with slots:
            reply = await router.acompletion("auto", [{"role": "user", "content": prompt}])
        assert reply.choices[0].message.content

    prompts = [json.loads(line)["prompt"] for line in sys.stdin]
    await asyncio.gather(*map(ask, prompts[:100]))
    began = time.monotonic()
    await asyncio.gather(*map(ask, prompts))
    print(time.monotonic() - began)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
