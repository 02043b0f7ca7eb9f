"""A script for OpenAI's Batch API. With OPENAI_BASE_URL=http://127.0.0.1:8000/v1, Shunter runs it."""

import json
import time

from openai import OpenAI

client = OpenAI()
lines = [
    {
        "custom_id": animal,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "gpt-6-luna", "messages": [{"role": "user", "content": f"What does a {animal} eat?"}]},
    }
    for animal in ("panda", "koala", "heron")
]
file = client.files.create(file=("questions.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
while batch.status not in ("completed", "failed", "expired", "cancelled"):
    time.sleep(0.5)
    batch = client.batches.retrieve(batch.id)
if not batch.output_file_id:
    raise SystemExit(f"The batch is {batch.status}: {batch.errors}")
for line in client.files.content(batch.output_file_id).text.splitlines():
    result = json.loads(line)
    print(f"{result['custom_id']}: {result['response']['body']['choices'][0]['message']['content']}")
