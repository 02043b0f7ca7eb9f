import json
import subprocess
import sys
from pathlib import Path

from tests.fake_provider.latch import Latch
from tests.support.project import rows
from tests.support.servers import until


def test_a_task_is_submitted_once_waited_for_judged_and_explained(site, fake_provider):
    here, latch, odd = site(), Latch(fake_provider, after=0), "a\x00b \ud83d"
    first, again = (
        here.post("/api/tasks", {"prompt": odd, "conversation": "a/b c"}, headers={"idempotency-key": "k"}, status=202)
        for _ in range(2)
    )
    assert (first["id"], again["id"], here.get("/api/tasks/task_1?wait=0.05")["finished"]) == (
        "task_1",
        "task_1",
        False,
    )
    assert (
        "asks for something else"
        in here.post("/api/tasks", {"prompt": "Other", "idempotency_key": "k"}, status=400)["error"]["message"]
    )
    latch.open()
    assert here.get("/api/tasks/task_1?wait=60")["text"] == "re: a\x00b \ufffd"
    here.post("/api/tasks/task_1/feedback", {"rating": 4}, status=204)
    shown = here.get("/api/tasks/task_1/explain")
    assert (shown["score"], shown["calls"][0]["model"]) == (0.75, "small")
    assert here.get("/api/conversations/a/b%20c")["messages"][0] == {"role": "user", "content": odd}
    assert here.get("/api/conversations")["data"] == [{"id": "a/b c"}]


def test_tasks_and_batches_are_cancelled_and_retried(site):
    here = site(workers=False)
    task, batch = (
        here.post("/api/tasks", {"prompt": "Hello"})["id"],
        here.post("/api/batches", {"rows": rows(3)})["batch"],
    )
    assert (
        here.post(f"/api/tasks/{task}/cancel")["state"],
        here.post(f"/api/batches/{batch}/cancel")["cancelled"],
    ) == ("cancelled", 3)
    here.post(f"/api/tasks/{batch}/cancel", status=404)
    assert (
        here.post(f"/api/tasks/{task}/retry")["state"],
        here.post(f"/api/batches/{batch}/retry", {"budget": 5})["budget_usd"],
    ) == ("pending", 5)
    with here.deployment.workers():
        until(lambda: here.get(f"/api/batches/{batch}")["state"] == "finished")
    assert [
        json.loads(line)["custom_id"] for line in here.send("GET", f"/api/batches/{batch}/results").data.splitlines()
    ] == ["r0", "r1", "r2"]


def test_an_uploaded_spreadsheet_takes_a_template(site, fake_provider):
    here = site()
    file = here.openai().files.create(
        file=("reviews.csv", "id;review\n1;Très bien\n".encode("cp1252")), purpose="batch"
    )
    batch = here.post("/api/batches", {"input_file_id": file.id, "template": "Rate: {review}"})["batch"]
    until(lambda: here.get(f"/api/batches/{batch}")["state"] == "finished")
    assert fake_provider.prompts() == ["Rate: Très bien"]


def test_bad_bodies_get_errors_that_name_the_cause(site):
    here, as_json = site(workers=False), {"content-type": "application/json"}
    for body, words in (
        ('{"prompt": ', "not JSON, at character 11"),
        ("[1]", "must be a JSON object"),
        ('{"prompt": "a", "expected": NaN}', "NaN"),
        ('{"prompt": "a", "max_token": 3}', "'max_token'"),
        ('{"prompt": "a", "expected": ' + "[" * 100 + "]" * 100 + "}", "nested deeper"),
        ("[" * 100_000, "body"),
    ):
        assert words in here.post("/api/tasks", body, headers=as_json, status=400)["error"]["message"]
    assert here.get("/api/nothing", status=404)["error"]["code"] == "not_found"


def test_readiness_follows_the_database_and_health_does_not(project, site):
    from tests.support.servers import PostgreSQL

    server = PostgreSQL()
    try:
        project.environment["SHUNTER_DATABASE_URL"] = server.new_database()
        here = site(workers=False)
        assert here.get("/readyz") == {"status": "ok", "workers": False, "config_is_current": True}
        server.stop()
        assert "127.0.0.1" not in json.dumps([here.get(path, status=503) for path in ("/readyz", "/v1/models")])
        assert here.get("/healthz") == {"status": "ok"}
        server.start()
        here.get("/readyz")
    finally:
        server.remove()


def test_schemathesis_finds_no_server_error(project, postgresql, site):
    """`python -m benchmarks.fuzz` runs it at length."""
    project.environment["SHUNTER_DATABASE_URL"] = postgresql.new_database()
    here = site()
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{here.url}/openapi.json", "--seed", "1"]
    options = ["--checks", "not_a_server_error", "--max-examples", "6", "--phases", "examples,fuzzing"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=project.folder)
    assert done.returncode == 0, done.stdout[-5000:]
    assert here.metrics()["outcomes_total", "small", "answered"] > 0
