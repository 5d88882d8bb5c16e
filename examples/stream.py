"""Streams an answer with the official client: python examples/stream.py [QUESTION]"""

import os
import sys

from openai import OpenAI

url = os.environ.get("TRACKYARD_URL", "http://127.0.0.1:8000")
client = OpenAI(
    base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
    api_key=os.environ.get("TRACKYARD_API_KEY", "none"),
)
question = " ".join(sys.argv[1:]) or "Why do trains run on rails?"
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": question}],
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
