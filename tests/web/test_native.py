import json
import subprocess
import sys
from pathlib import Path

from tests.fake_provider.latch import Latch
from tests.support.project import rows
from tests.support.servers import until


def test_a_task_is_submitted_once_waited_for_judged_and_explained(site, fake_provider):
    web, latch, odd = site(), Latch(fake_provider, after=0), "a\x00b \ud83d"
    first, again = (
        web.post("/api/tasks", {"prompt": odd, "conversation": "a/b c"}, headers={"idempotency-key": "k"}, status=202)
        for _ in range(2)
    )
    assert (first["id"], again["id"], web.get("/api/tasks/task_1?wait=0.05")["finished"]) == (
        "task_1",
        "task_1",
        False,
    )
    assert (
        "asks for something else"
        in web.post("/api/tasks", {"prompt": "Other", "idempotency_key": "k"}, status=400)["error"]["message"]
    )
    latch.open()
    assert web.get("/api/tasks/task_1?wait=60")["text"] == "re: a\x00b \ufffd"
    web.post("/api/tasks/task_1/feedback", {"rating": 4}, status=204)
    shown = web.get("/api/tasks/task_1/explain")
    assert (shown["score"], shown["calls"][0]["model"]) == (0.75, "small")
    assert web.get("/api/conversations/a/b%20c")["messages"][0] == {"role": "user", "content": odd}
    assert web.get("/api/conversations")["data"] == [{"id": "a/b c"}]


def test_tasks_and_batches_are_cancelled_and_retried(site):
    web = site(workers=False)
    task, batch = (
        web.post("/api/tasks", {"prompt": "Hello"})["id"],
        web.post("/api/batches", {"rows": rows(3)})["batch"],
    )
    assert (
        web.post(f"/api/tasks/{task}/cancel")["state"],
        web.post(f"/api/batches/{batch}/cancel")["cancelled"],
    ) == ("cancelled", 3)
    web.post(f"/api/tasks/{batch}/cancel", status=404)
    assert (
        web.post(f"/api/tasks/{task}/retry")["state"],
        web.post(f"/api/batches/{batch}/retry", {"budget": 5})["budget_usd"],
    ) == ("pending", 5)
    with web.deployment.workers():
        until(lambda: web.get(f"/api/batches/{batch}")["state"] == "finished")
    assert [
        json.loads(line)["custom_id"] for line in web.send("GET", f"/api/batches/{batch}/results").data.splitlines()
    ] == ["r0", "r1", "r2"]


def test_an_uploaded_spreadsheet_takes_a_template(site, fake_provider):
    web = site()
    file = web.openai().files.create(file=("reviews.csv", "id;review\n1;Très bien\n".encode("cp1252")), purpose="batch")
    batch = web.post("/api/batches", {"input_file_id": file.id, "template": "Rate: {review}"})["batch"]
    until(lambda: web.get(f"/api/batches/{batch}")["state"] == "finished")
    assert fake_provider.prompts() == ["Rate: Très bien"]


def test_bad_bodies_get_errors_that_name_the_cause(site):
    web, as_json = site(workers=False), {"content-type": "application/json"}
    for body, words in (
        ('{"prompt": ', "not JSON, at character 11"),
        ("[1]", "must be a JSON object"),
        ('{"prompt": "a", "expected": NaN}', "NaN"),
        ('{"prompt": "a", "max_token": 3}', "'max_token'"),
        ('{"prompt": "a", "expected": ' + "[" * 100 + "]" * 100 + "}", "nested deeper"),
        ("[" * 100_000, "body"),
    ):
        assert words in web.post("/api/tasks", body, headers=as_json, status=400)["error"]["message"]
    assert web.get("/api/nothing", status=404)["error"]["code"] == "not_found"


def test_readiness_follows_the_database_and_health_does_not(project, site):
    from tests.support.servers import PostgreSQL

    server = PostgreSQL()
    try:
        project.environment["SHUNTER_DATABASE_URL"] = server.new_database()
        web = site(workers=False)
        assert web.get("/readyz") == {"status": "ok", "workers": False, "config_is_current": True}
        server.stop()
        assert "127.0.0.1" not in json.dumps([web.get(path, status=503) for path in ("/readyz", "/v1/models")])
        assert web.get("/healthz") == {"status": "ok"}
        server.start()
        web.get("/readyz")
    finally:
        server.remove()


def test_schemathesis_finds_no_server_error(project, postgresql, site):
    """`python -m benchmarks.fuzz` runs it at length."""
    project.environment["SHUNTER_DATABASE_URL"] = postgresql.new_database()
    web = site()
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{web.url}/openapi.json", "--seed", "1"]
    options = ["--checks", "not_a_server_error", "--max-examples", "6", "--phases", "examples,fuzzing"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=project.folder)
    assert done.returncode == 0, done.stdout[-5000:]
    assert web.metrics()["outcomes_total", "small", "answered"] > 0
