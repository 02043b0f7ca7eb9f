"""Small PDFs and images."""

import base64
import io
import json
import re

import pypdf

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def pdf(title, pages=1, password=None):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(72, 72)
    writer.add_metadata({"/Title": title})
    if password:
        writer.encrypt(password)
    writer.write(file)
    return file.getvalue()


def files_in(seen):
    """The files in a request to the fake provider, in any provider's format."""
    return [base64.b64decode(data) for data in re.findall(r'(?:;base64,|"data": ")([^"]+)"', json.dumps(seen.body))]


def title_of(content):
    return pypdf.PdfReader(io.BytesIO(content)).metadata.title
