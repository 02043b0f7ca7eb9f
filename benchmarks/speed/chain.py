"""The first peer: a bare Celery chain of three tasks, with a worker process for each. It stores nothing.

Run as a script, it takes prompts on its standard input as JSONL. With the argument `chain` it prints the seconds for
all the chains, and with `each` the median of one chain at a time. With `call` it only sends the middle task.
"""

import json
import os
import statistics
import sys
import time

import celery
import redis
import urllib3

app = celery.Celery("chain", broker=os.environ["CHAIN_BROKER"])
app.conf.update(task_ignore_result=True, worker_enable_remote_control=False, worker_disable_rate_limits=True)
# Like Shunter's internal messages, these are not copied to Redis's list of unacknowledged ones.
app.conf.broker_transport_options = {"ack_emulation": False}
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
    _redis.rpush("ended", 1)


def run(prompts):
    began = time.monotonic()
    for prompt in prompts:
        celery.chain(classify.s(prompt), call.s(), learn.s()).delay()
    while _redis.llen("ended") < len(prompts):
        time.sleep(0.02)
    _redis.delete("ended")
    return time.monotonic() - began


def run_one(prompt):
    time.sleep(0.15)
    began = time.monotonic()
    celery.chain(classify.s(prompt), call.s(), learn.s()).delay()
    _redis.blpop("ended")
    return time.monotonic() - began


if __name__ == "__main__":
    prompts = [json.loads(line)["prompt"] for line in sys.stdin]
    if sys.argv[1] == "call":
        for prompt in prompts:
            call.delay(classify(prompt))
    else:
        run(prompts[:100])
        print(run(prompts) if sys.argv[1] == "chain" else statistics.median(map(run_one, prompts)))
