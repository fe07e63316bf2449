"""One conversation, written as each client, gateway and agent would log it."""

import json
import shutil

SYSTEM = "Be brief. " * 30
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "cat", "arguments": f'{{"n": {n}}}'}}
    for n in range(2)
]
CONVERSATION = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": "What do the files say? é"},
    {"role": "assistant", "content": "I will look.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "c0", "content": "alpha " * 40},
    {"role": "tool", "tool_call_id": "c1", "content": "beta " * 40},
    {"role": "assistant", "content": "Alpha and beta."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Gladly."},
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [{"name": "cat", "description": "Print a file.", "parameters": SCHEMA, "strict": False}]
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def model_with_tools(folder, base):
    """`base`, with a chat template that shows tools and calls."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("chat_template*"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def requests(conversation):
    return [conversation[:n] for n, m in enumerate(conversation) if m["role"] == "assistant"]


def calls(message):
    return [
        (c["id"], c["function"]["name"], json.loads(c["function"]["arguments"]))
        for c in message.get("tool_calls", ())
    ]


def chat_body(messages, tools):
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": t} for t in tools] or None,
    }


def block_message(m):
    if m["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": m["tool_call_id"], "content": m["content"]}
        return {"role": "user", "content": [result]}
    uses = [
        {"type": "tool_use", "id": i, "name": name, "input": args} for i, name, args in calls(m)
    ]
    return {"role": m["role"], "content": [{"type": "text", "text": m["content"]}, *uses]}


def messages_body(messages, tools):
    system = [m["content"] for m in messages if m["role"] == "system"]
    return {
        "system": system[0] if system else "",
        "messages": [block_message(m) for m in messages[len(system) :]],
        "tools": [
            {
                "name": t["name"],
                "description": t["description"],
                "input_schema": t["parameters"],
                "strict": False,
            }
            for t in tools
        ],
    }


def items(m):
    if m["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": m["tool_call_id"], "output": m["content"]}
        ]
    own = [
        {"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)}
        for i, n, a in calls(m)
    ]
    return [{"type": "message", "role": m["role"], "content": m["content"]}, *own]


def responses_body(messages, tools):
    return {
        "input": [item for m in messages for item in items(m)],
        "tools": [{"type": "function", **t} for t in tools],
    }


ROUTES = {
    "/v1/chat/completions": chat_body,
    "/v1/messages": messages_body,
    "/v1/responses": responses_body,
}


def exchanges(conversation):
    return [(request, conversation[len(request)]) for request in requests(conversation)]


def chat_log(conversation, tools=()):
    for request, reply in exchanges(conversation):
        yield {
            "body": chat_body(request, tools) | {"session_id": "s"},
            "response": {"choices": [{"message": reply}]},
        }


def messages_log(conversation, tools=()):
    for request, reply in exchanges(conversation):
        headers = {"X-Session-Id": "s"}
        yield {
            "body": messages_body(request, tools),
            "headers": headers,
            "response": block_message(reply),
        }


def responses_log(conversation, tools=()):
    """Each request has only what is new."""
    done = 0
    for request, reply in exchanges(conversation):
        link = {"previous_response_id": f"r{done}"} if done else {"session_id": "s"}
        body, done = responses_body(request[done:], tools) | link, len(request) + 1
        yield {"body": body, "response": {"id": f"r{done}", "output": items(reply)}}


def litellm_log(conversation, tools=()):
    for line in chat_log(conversation, tools):
        body = line["body"]
        yield {
            "call_type": "acompletion",
            "session_id": "s",
            "messages": json.dumps(body["messages"]),
            "model_parameters": {"tools": body["tools"]},
            "response": line["response"],
        }


def otel_log(conversation, tools=()):
    def message(m):
        if m["role"] == "tool":
            parts = [
                {"type": "tool_call_response", "id": m["tool_call_id"], "response": m["content"]}
            ]
        else:
            parts = [{"type": "text", "content": m["content"]}]
            parts += [
                {"type": "tool_call", "id": i, "name": n, "arguments": a} for i, n, a in calls(m)
            ]
        return {"role": m["role"], "parts": parts}

    spans = [{"name": "GET /health", "attributes": []}]
    for request, reply in exchanges(conversation):
        values = {
            "operation.name": "chat",
            "conversation.id": "s",
            "input.messages": json.dumps(list(map(message, request))),
            "output.messages": json.dumps([message(reply)]),
            "tool.definitions": json.dumps([{"type": "function", **t} for t in tools]),
        }
        attributes = [
            {"key": f"gen_ai.{k}", "value": {"stringValue": v}} for k, v in values.items()
        ]
        spans.insert(0, {"startTimeUnixNano": str(len(request)), "attributes": attributes})
    yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def claude_code_log(conversation):
    """A line for each block, and each tool result right after its call."""
    lines = []
    for number, m in enumerate(conversation):
        if m["role"] == "system":
            snapshot = {"type": "prompt_snapshot", "systemPrompt": [m["content"]]}
            lines.append({"type": "attachment", "attachment": snapshot})
            continue
        message = block_message(m)
        own = [
            {
                "type": message["role"],
                "message": {**message, "id": f"m{number}", "content": [block]},
            }
            for block in message["content"]
        ]
        place = len(lines) - (m.get("tool_call_id") == "c0")
        lines[place:place] = own
    yield {"type": "queue-operation", "sessionId": "s"}
    for number, line in enumerate(lines):
        yield {
            **line,
            "sessionId": "s",
            "uuid": f"u{number}",
            "parentUuid": f"u{number - 1}" if number else None,
        }


def codex_log(conversation):
    yield {"type": "session_meta", "payload": {"id": "s"}}
    for item in (item for m in conversation for item in items(m)):
        yield {"type": "response_item", "payload": item}
        yield {"type": "event_msg", "payload": {"type": "token_count"}}


def pi_log(conversation):
    yield {"type": "session", "id": "s", "version": 3}
    for number, m in enumerate(conversation):
        blocks = [{"type": "text", "text": m["content"]}]
        blocks += [{"type": "toolCall", "id": i, "name": n, "arguments": a} for i, n, a in calls(m)]
        message = {
            "role": m["role"].replace("tool", "toolResult"),
            "content": blocks,
            "toolCallId": m.get("tool_call_id"),
        }
        yield {
            "type": "message",
            "id": f"e{number}",
            "parentId": f"e{number - 1}" if number else None,
            "message": message,
        }
