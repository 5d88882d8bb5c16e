"""What the examples share: a question with files, through the official client."""

import base64
import mimetypes
import os
from pathlib import Path
from typing import Any

from openai import OpenAI

FILES = Path(__file__).parent / "files"
url = os.environ.get("TRACKYARD_URL", "http://127.0.0.1:8000")
client = OpenAI(
    base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
    api_key=os.environ.get("TRACKYARD_API_KEY", "none"),
)


def attach(path: Path) -> Any:
    kind = mimetypes.guess_type(path)[0]
    data = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    if kind == "application/pdf":
        return {"type": "file", "file": {"filename": path.name, "file_data": data}}
    return {"type": "image_url", "image_url": {"url": data}}


def ask(files: list[Path], question: str, schema: Any = None) -> str:
    content: Any = [*map(attach, files), {"type": "text", "text": question}]
    form: Any = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": content}],
        response_format=form if schema else {"type": "text"},
        # These examples copy facts out of files, which sampling would only garble.
        temperature=0,
        max_tokens=800,
    )
    return (reply.choices[0].message.content or "").strip()


def record(**fields: Any) -> Any:
    """Returns the schema of an object with just these fields."""
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed
