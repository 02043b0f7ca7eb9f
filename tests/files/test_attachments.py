import csv
import functools
import http.server
import json
import shutil
import threading

import pytest
import sqlalchemy as sa

from shunter import Client, InputError
from shunter.storage import pruning
from shunter.storage.tables import attachments
from shunter.tasks.checks.judging import judge_request
from shunter.tasks.request import Request
from tests.fake_provider.server import Say
from tests.support.documents import PNG, files_in, pdf, title_of

FORMATS = ("openai", "responses", "anthropic", "gemini")
INVOICE = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}


@pytest.fixture
def invoices(project, fake_provider):
    (project.folder / "in/2026").mkdir(parents=True)
    for name, content in {
        "a.pdf": pdf("1"),
        "2026/b c.PDF": pdf("2", 3),
        ".DS_Store": b"\0",
        "Thumbs.db": b"\0",
    }.items():
        project.write(f"in/{name}", content)
    project.write("invoice.json", json.dumps(INVOICE))
    fake_provider.respond = lambda seen: Say(f'{{"number": {title_of(*files_in(seen))}}}')


def numbers(project):
    return [
        (row["file"], row["number"]) for row in csv.DictReader((project.folder / "out.csv").read_text().splitlines())
    ]


def stored(client):
    with client._deployment.database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(attachments))


@pytest.mark.parametrize("given", [["in"], ["in/**/*.*"], ["in/2026/b c.PDF", "in/a.pdf"]])
def test_a_folder_of_pdfs_becomes_a_table_of_typed_fields(project, invoices, given):
    project.shunter("run", *given, "-o", "out.csv", "--schema", "invoice.json")
    assert numbers(project) == [("in/2026/b c.PDF", "2"), ("in/a.pdf", "1")]


def test_workers_elsewhere_need_no_shared_disk(distributed, invoices):
    distributed.shunter("submit", "in", "--schema", "invoice.json")
    shutil.rmtree(distributed.folder / "in")
    distributed.celery_worker("classify,learn,model.small,model.large")
    distributed.shunter("results", "batch_1", "--wait", "-o", "out.csv")
    assert numbers(distributed) == [("in/2026/b c.PDF", "2"), ("in/a.pdf", "1")]


def test_a_file_is_stored_and_paid_for_once_by_its_content(project, invoices, fake_provider, database_url, monkeypatch):
    monkeypatch.chdir(project.folder)
    with Client(database_url=database_url) as client:
        client.run("in", schema=INVOICE, model="small")
        (project.folder / "in/a.pdf").rename(project.folder / "in/renamed.pdf")
        client.run("in", schema=INVOICE, model="small")
        client.run("in", schema=INVOICE, model="small", template="Look closely.")
        assert (len(fake_provider.seen), stored(client)) == (4, 2)
        project.write("in/renamed.pdf", pdf("9"))
        client.run("in", "out.csv", schema=INVOICE, model="small")
        assert (len(fake_provider.seen), numbers(project)[1]) == (5, ("in/renamed.pdf", "9"))
        pruning.prune(client._deployment.database, 3600, dry_run=False)
        assert stored(client) == 3
        pruning.prune(client._deployment.database, 0, dry_run=False)
        assert stored(client) == 0


@pytest.mark.parametrize("provider", FORMATS)
@pytest.mark.parametrize("deadline", [None, pytest.param("10h", marks=pytest.mark.slow)])
def test_each_provider_gets_the_files_in_its_own_format(project, client, fake_provider, provider, deadline):
    project.configure({"small": project.model("small", provider, batch_api=True)})
    project.write("a.png", PNG), project.write("a.pdf", pdf("1")), project.write("a.txt", "Crème\r\n".encode("utf-16"))
    rows = [{"files": ["a.png", "a.txt"], "scan": "a.pdf", "topic": "cats"}]
    assert client.run(rows, attach=["files", "scan"], template="On {topic}?", deadline=deadline).succeeded == 1
    (seen,) = fake_provider.seen
    assert (files_in(seen), seen.batched) == ([PNG, pdf("1")], bool(deadline))
    assert seen.prompt == "<document>\nCrème\n\n</document>\n\nOn cats?"
    kinds = {"openai": ("image_url", "file_data"), "responses": ("input_image", "input_file")}
    kinds |= {"anthropic": ('"image"', '"document"'), "gemini": ("image/png", "application/pdf")}
    assert all(kind in json.dumps(seen.body) for kind in kinds[provider])


def test_files_go_only_to_models_that_can_read_them(project, client, fake_provider):
    project.configure({"small": project.model("small"), "large": project.model("large", capabilities=["json"])})
    rows = [{"prompt": "What is it?", "image": project.write("a.png", PNG)}]
    with pytest.raises(InputError, match="no model can read its file: large lacks the capability vision"):
        client.run(rows, attach="image", model="large")
    client.run(rows, attach="image")
    assert [seen.model for seen in fake_provider.seen] == ["small-1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.pdf", None, "there is no file 'gone.pdf'"),
        ("", None, "it names no file under 'scan'"),
        ("big.pdf", lambda: b"%PDF-" + bytes(20_000_000), "larger than the limit of 20 MB"),
        ("big.png", lambda: PNG + bytes(8_000_000), "large takes no image above 7.5 MB"),
        ("empty.png", lambda: b"", "is empty"),
        ("cut.pdf", lambda: pdf("1")[:100], "cannot be read as a PDF"),
        ("locked.pdf", lambda: pdf("1", password="x"), "needs a password"),
        ("login.pdf", lambda: b"<html>Sign in</html>", "is not the PDF that its name says"),
        ("a.docx", lambda: b"PK\x03\x04" + bytes(range(256)), "is not a PDF, text, or a PNG"),
    ],
)
def test_a_file_that_cannot_be_sent_is_refused_before_any_call(project, client, fake_provider, name, content, message):
    if content:
        project.write(name, content())
    rows = [{"scan": project.write("good.png", PNG)}, {"scan": name}]
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        client.run(rows, attach="scan", template="Describe it.", model="large")
    assert fake_provider.seen == []


def test_a_path_may_start_from_the_tables_folder(project, client, invoices, fake_provider):
    client.run(project.write("in/list.csv", "Scan,model\na.pdf,Civic\n"), attach="scan", schema=INVOICE)
    assert files_in(*fake_provider.seen) == [pdf("1")]
    project.write("a.pdf", pdf("5"))
    with pytest.raises(InputError, match=r"'a\.pdf' could be .* or "):
        client.run("in/list.csv", attach="scan", schema=INVOICE)


def test_a_url_is_downloaded_by_the_users_own_command(project, client, invoices, fake_provider):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        rows = [{"url": f"http://127.0.0.1:{server.server_port}/in/{name}"} for name in ("2026/b c.PDF", "x.pdf")]
        with pytest.raises(InputError, match=r"line 2: .*x\.pdf' cannot be downloaded .*404"):
            client.run(rows, attach="url", schema=INVOICE)
        client.run(rows[:1] * 20, attach="url", schema=INVOICE)
        server.shutdown()
    assert files_in(*fake_provider.seen) == [pdf("2", 3)]


def test_examples_may_have_files_too(project, client, fake_provider):
    project.write("a.png", PNG), project.write("a.pdf", pdf("1"))
    examples = project.write("examples.csv", "scan,expected\na.png,a dot\n")
    client.run([{"scan": "a.pdf"}], attach="scan", template="Describe it.", examples=examples)
    assert files_in(*fake_provider.seen) == [PNG, pdf("1")]


def test_results_do_not_land_among_the_files_that_are_read(client, invoices):
    for given, out in (("in", "in/out.csv"), ("in/*", "in/a.pdf")):
        with pytest.raises(InputError, match="write the results"):
            client.run(given, out, schema=INVOICE)


def test_the_judge_sees_the_tasks_files(read):
    (read.folder / "a.png").write_bytes(PNG)
    request = Request.from_json(read("scan\na.png\n", "in.csv", attach="scan", template="Describe it.")[0].request)
    assert [each.size for each in judge_request(request, "A dot.", "A cat.").attachments] == [len(PNG)]


def test_a_request_over_http_can_name_no_file(project, site, fake_provider):
    served = site(workers=False)
    rows = [{"prompt": "Read it.", "scan": project.write("secret.txt", "a b")}]
    for option in ({"attach": "scan"}, *({f"{name}_file": "secret.txt"} for name in ("template", "system", "labels"))):
        served.send("POST", "/api/batches", {"rows": rows} | option, status=400)
    part = {"type": "attachment", "attachment": {"digest": "0" * 64, "media_type": "image/png", "size": 1}}
    reply = served.send("POST", "/api/tasks", {"messages": [{"role": "user", "content": [part]}]}, status=400)
    assert "a part must be of type" in reply.json()["error"]["message"]


def test_a_linked_folder_is_read_once_and_a_table_among_the_files_gets_a_warning(project, client, invoices):
    (project.folder / "more").mkdir()
    project.write("more/part.csv", "prompt\na\nb\n")
    (project.folder / "in/linked").symlink_to("../more")
    (project.folder / "more/back").symlink_to("../in")
    estimate = client.estimate("in", schema=INVOICE)
    assert (estimate.rows, estimate.warnings[0][:33]) == (3, "in/linked/part.csv is sent whole,")
