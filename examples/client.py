"""Send two turns of one session. The second drops a tool's output from the middle of the chat.

Start `scr serve`, then run `python examples/client.py [URL]`.
"""

import sys
import uuid
from typing import Any

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000/v1"
client = OpenAI(base_url=url, api_key="unused")
session = uuid.uuid4().hex

build_log = "\n".join(f"compiling module_{n}.c ... ok" for n in range(25))
notes = " ".join(f"Test {n} takes {n * 3 % 17 + 1} seconds." for n in range(25))
messages: list[Any] = [
    {"role": "user", "content": f"The build log:\n{build_log}"},
    {"role": "assistant", "content": "The build passed."},
    {"role": "user", "content": f"{notes} How long does test 4 take?"},
]


def ask() -> None:
    response = client.chat.completions.create(
        model="default", messages=messages, max_tokens=16, extra_body={"session_id": session}
    )
    answer = response.choices[0].message.content
    print(f"{answer!r}\n{response.model_dump()['sglext']['scr']}\n")
    messages.append({"role": "assistant", "content": answer})


ask()
messages[0]["content"] = "The build log: [removed]"
messages.append({"role": "user", "content": "And test 9?"})
ask()
