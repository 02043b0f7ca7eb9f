"""The first peer: a bare Celery chain of three tasks, with a worker process for each. It stores nothing.

Run as a script, it sends the prompts on its standard input, and prints the seconds until the last chain has ended.
"""

import json
import os
import sys
import time

import celery
import redis
import urllib3

app = celery.Celery("chain", broker=os.environ["CHAIN_BROKER"])
app.conf.update(task_ignore_result=True, worker_enable_remote_control=False, worker_disable_rate_limits=True)
_http, _redis = urllib3.PoolManager(maxsize=1000), redis.Redis.from_url(os.environ["CHAIN_BROKER"])


@app.task(name="classify", queue="chain.classify")
def classify(prompt):
    return {"model": "small-1", "messages": [{"role": "user", "content": prompt}]}


@app.task(name="call", queue="chain.call")
def call(body):
    return _http.request("POST", f"{os.environ['CHAIN_URL']}/chat/completions", json=body).json()


@app.task(name="learn", queue="chain.learn")
def learn(reply):
    assert reply["choices"][0]["message"]["content"]
    _redis.incr("ended")


def run(prompts):
    _redis.delete("ended")
    began = time.monotonic()
    for prompt in prompts:
        celery.chain(classify.s(prompt), call.s(), learn.s()).delay()
    while int(_redis.get("ended") or 0) < len(prompts):
        time.sleep(0.02)
    return time.monotonic() - began


if __name__ == "__main__":
    prompts = [json.loads(line)["prompt"] for line in sys.stdin]
    run(prompts[:100])
    print(run(prompts))
