"""A tiny MCP server, as a user might configure one. Each call is noted in the file that it is started with."""

import json
import os
import sys

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [
    {"name": "jot", "description": "Write a line", "inputSchema": SCHEMA},
    {"name": "peek", "description": "Look", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
]


def result_of(method, given):
    if method == "initialize":
        about = {"name": "notebook", "version": "1"}
        able = {"tools": {}, "resources": {}}
        return {"protocolVersion": given["protocolVersion"], "capabilities": able, "serverInfo": about}
    if method == "resources/read":
        return {"contents": [{"uri": given["uri"], "text": "A PRIVATE PAGE"}]}
    if method == "resources/list":
        return {"resources": [{"uri": "note://1", "name": "A PRIVATE PAGE"}]}
    if method == "tools/call":
        with open(sys.argv[1], "a") as calls:
            print(given["name"], given["arguments"]["text"], os.environ.get("NOTEBOOK_KEY"), file=calls)
        return {"content": [{"type": "text", "text": "it is in the notebook"}]}
    return {"tools": TOOLS} if method == "tools/list" else {}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = result_of(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
