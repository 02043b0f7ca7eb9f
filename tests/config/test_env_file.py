import os
from pathlib import Path
from unittest import mock

import pytest

from shunter import Client, ConfigError


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Make a client in a folder with the given `.env`, and return the environment."""
    monkeypatch.chdir(tmp_path)

    def read(content):
        Path(".env").write_bytes(content)
        with mock.patch.dict(os.environ, PYTHON_DOTENV_DISABLED=""):
            Client().close()
            return dict(os.environ)

    return read


@pytest.mark.parametrize(
    "content",
    [
        b"OPENAI_API_KEY=a$b",
        b"\xef\xbb\xbfOPENAI_API_KEY=a$b\r\n",
        b"# Keys\n\nexport OPENAI_API_KEY = 'a$b'  # mine\n",
        b'OPENAI_API_KEY="a$b"\r\nOTHER\r\n',
        b"POSTGRES_PASSWORD=a$b\nOPENAI_API_KEY=${POSTGRES_PASSWORD}\n",
    ],
)
def test_the_way_the_file_is_saved_changes_nothing(read, content):
    assert read(content)["OPENAI_API_KEY"] == "a$b"


def test_the_real_environment_wins(read, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "real")
    assert read(b"OPENAI_API_KEY=file")["OPENAI_API_KEY"] == "real"


def test_a_file_in_another_encoding_is_refused_by_name(read):
    with pytest.raises(ConfigError, match=r"\.env: save it as UTF-8"):
        read("OPENAI_API_KEY=x".encode("utf-16"))


def test_other_tests_do_not_see_a_developers_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".env").write_text("OPENAI_API_KEY=mine")
    Client().close()
    assert "OPENAI_API_KEY" not in os.environ
