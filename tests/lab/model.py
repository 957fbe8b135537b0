"""One scripted model on loopback that speaks the APIs of all four CLIs.

A prompt carries its own script, made by `script(...)`. Each step is a dict:

    {"read": PATH}  {"write": PATH, "text": T}  {"edit": PATH, "old": A, "new": B}  {"sh": COMMAND}
    {"call": TOOL, "input": {...}}      one of subagent-mcp's tools, or of another "server"
    {"tool": NAME, "input": ...}        a native tool, by its own name
    {"say": TEXT, "times": N}           answer; a write takes "times" too
    {"echo": True}                      answer with the last tool result
    {"http": STATUS}                    fail, on every retry too; it takes "headers", and fields for the "error"
    {"cut": True}                       end the stream before the answer is complete, on every retry too
    {"calls": [STEP, ...]}              several calls at once
    {"think": TEXT, ...}                reason first
    {"stop": "length", ...}             end the answer at the token limit; or "refusal"
    {"sleep": SECONDS}  {"hold": NAME}  delay the next step; a hold lasts until `release(NAME)`
    {"only": PROVIDER, ...}             a step that the other providers skip
    {"if": TEXT, ...}  {"unless": TEXT, ...}    a step that depends on the words around the script

The model keeps no position. It counts the tool results and answers that follow the newest script.
"""

import json
import threading
import time
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .standin import steps_in

MARKER = "SCRIPT:"
CACHED = 40  # of each request's 100 input tokens


def script(*steps):
    """A plain string is short for an answer."""
    return MARKER + json.dumps([{"say": step} if isinstance(step, str) else step for step in steps])


def new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


class Anthropic:
    provider = "claude"

    @staticmethod
    def history(body):
        for message in body["messages"]:
            content = message["content"]
            for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                if block["type"] == "tool_result":
                    yield "result", text_of(block.get("content"))
                elif block["type"] == "text":
                    yield message["role"], block["text"]

    @staticmethod
    def tools(body):
        return [tool["name"] for tool in body.get("tools", ())]

    @staticmethod
    def native(step):
        if "sh" in step:
            return "Bash", {"command": step["sh"]}
        if "read" in step:
            return "Read", {"file_path": step["read"]}
        if "write" in step:
            return "Write", {"file_path": step["write"], "content": step["text"]}
        return "Edit", {"file_path": step["edit"], "old_string": step["old"], "new_string": step["new"]}

    @staticmethod
    def events(body, text, calls, step):
        usage = {"input_tokens": 100 - CACHED, "cache_read_input_tokens": CACHED, "output_tokens": 10}
        blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})] if not calls else []
        for name, given in calls:
            block = {"type": "tool_use", "id": new_id("toolu"), "name": name, "input": {}}
            blocks.append((block, {"type": "input_json_delta", "partial_json": json.dumps(given)}))
        if "think" in step:
            thought = {"type": "thinking", "thinking": "", "signature": "signed"}
            blocks.insert(0, (thought, {"type": "thinking_delta", "thinking": step["think"]}))
        message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": body["model"]}
        yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
        for index, (block, delta) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop = {"length": "max_tokens", "refusal": "refusal"}.get(step.get("stop"), "tool_use" if calls else "end_turn")
        yield {"type": "message_delta", "usage": usage, "delta": {"stop_reason": stop}}
        yield {"type": "message_stop"}


class Responses:
    provider = "codex"

    @staticmethod
    def history(body):
        for item in body["input"]:
            if item.get("type", "").endswith("_output") and item.get("call_id"):
                yield "result", text_of(item["output"])
            elif item.get("role") in ("user", "assistant"):
                yield item["role"], text_of(item["content"])

    @staticmethod
    def tools(body):
        for tool in (tool for holder in (body, *body["input"]) for tool in holder.get("tools") or ()):
            prefix = tool["name"] + "." if "tools" in tool and tool["name"].startswith("mcp__") else ""
            yield from (prefix + leaf.get("name", "") for leaf in tool.get("tools", [tool]))

    @staticmethod
    def native(step):
        if "sh" in step or "read" in step:
            return "exec_command", {"cmd": step.get("sh") or f"cat '{step['read']}'", "yield_time_ms": 30_000}
        if "write" in step:
            body = f"*** Add File: {step['write']}\n" + "".join(f"+{line}\n" for line in step["text"].splitlines())
        else:
            body = f"*** Update File: {step['edit']}\n@@\n-{step['old']}\n+{step['new']}\n"
        return "apply_patch", f"*** Begin Patch\n{body}*** End Patch"

    @classmethod
    def call_item(cls, body, name, given):
        if name not in set(cls.tools(body)):  # most models reach their tools through JavaScript
            name, given = "exec", f"text(await tools.{name}({json.dumps(given)}));"
        namespace, _, name = name.rpartition(".")
        item = {"type": "function_call", "arguments": json.dumps(given)}
        item = {"type": "custom_tool_call", "input": given} if isinstance(given, str) else item
        return item | {"call_id": new_id("call"), "name": name, **({"namespace": namespace} if namespace else {})}

    @classmethod
    def events(cls, body, text, calls, step):
        said = {"type": "message", "id": new_id("msg"), "role": "assistant"}
        said["content"] = [{"type": "output_text", "text": text}]
        items = [cls.call_item(body, *call) for call in calls] or [said]
        if "think" in step:
            summary = [{"type": "summary_text", "text": step["think"]}]
            items.insert(0, {"type": "reasoning", "id": new_id("rs"), "summary": summary, "encrypted_content": "x"})
        usage = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": CACHED}, "output_tokens": 10}
        response = {"id": new_id("resp"), "usage": usage | {"total_tokens": 110}}
        yield {"type": "response.created", "response": response}
        yield from ({"type": "response.output_item.done", "item": item} for item in items)
        if reason := {"length": "max_output_tokens", "refusal": "content_filter"}.get(step.get("stop")):
            yield {"type": "response.incomplete", "response": response | {"incomplete_details": {"reason": reason}}}
        else:
            yield {"type": "response.completed", "response": response}


class Gemini:
    provider = "gemini"

    @staticmethod
    def history(body):
        for content in body.get("contents", ()):
            for part in content.get("parts", ()):
                if "functionResponse" in part:
                    response = part["functionResponse"]["response"]
                    yield "result", response.get("output") or json.dumps(response)
                elif "text" in part:
                    yield "user" if content.get("role") == "user" else "assistant", part["text"]

    @staticmethod
    def tools(body):
        return [each["name"] for tool in body.get("tools", ()) for each in tool.get("functionDeclarations", ())]

    @staticmethod
    def native(step):
        if "sh" in step:
            return "run_shell_command", {"command": step["sh"]}
        if "read" in step:
            return "read_file", {"file_path": step["read"]}
        if "write" in step:
            return "write_file", {"file_path": step["write"], "content": step["text"]}
        change = {"old_string": step["old"], "new_string": step["new"], "instruction": "as given"}
        return "replace", {"file_path": step["edit"], **change}

    @staticmethod
    def events(body, text, calls, step):
        parts = [{"functionCall": {"name": name, "args": given}} for name, given in calls] or [{"text": text}]
        thoughts = [{"text": step["think"], "thought": True}] if "think" in step else []
        reason = {"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(step.get("stop"), "STOP")
        usage = {"promptTokenCount": 100, "cachedContentTokenCount": CACHED, "candidatesTokenCount": 10}
        yield {
            "candidates": [{"content": {"role": "model", "parts": thoughts + parts}, "finishReason": reason}],
            "usageMetadata": usage | {"totalTokenCount": 110},
        }


class Chat:
    provider = "opencode"

    @staticmethod
    def history(body):
        for message in body["messages"]:
            if message["role"] == "tool" or message.get("content"):
                yield "result" if message["role"] == "tool" else message["role"], text_of(message["content"])

    @staticmethod
    def tools(body):
        return [tool["function"]["name"] for tool in body.get("tools", ())]

    @staticmethod
    def native(step):
        if "sh" in step:
            return "bash", {"command": step["sh"]}
        if "read" in step:
            return "read", {"filePath": step["read"]}
        if "write" in step:
            return "write", {"filePath": step["write"], "content": step["text"]}
        return "edit", {"filePath": step["edit"], "oldString": step["old"], "newString": step["new"]}

    @staticmethod
    def events(body, text, calls, step):
        delta = {"role": "assistant", "content": text, "reasoning_content": step.get("think")}
        for index, (name, given) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(given)}
            made = {"index": index, "id": new_id("call"), "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append(made)
        reason = {"length": "length", "refusal": "content_filter"}.get(
            step.get("stop"), "tool_calls" if calls else "stop"
        )
        usage = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": CACHED}, "completion_tokens": 10}
        yield {
            "id": new_id("chat"),
            "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
            "usage": usage | {"total_tokens": 110},
        }


APIS = {"/v1/messages": Anthropic, "/responses": Responses, "Content": Gemini, "/chat/completions": Chat}


def due_steps(history, provider):
    """The pauses that are due, and then the step."""
    steps, done = [], 0
    for role, text in history:
        if role == "user" and MARKER + "[" in text:
            steps, done = steps_in(text, text.index(MARKER + "[") + len(MARKER)), 0
        elif role in ("result", "assistant"):
            done += 1
    pauses = []
    for step in (step for step in steps if step.get("only", provider) == provider):
        if step.keys() & {"sleep", "hold"}:
            pauses.append(step)
        elif done:
            pauses, done = [], max(0, done - len(step.get("calls", [step])))
        else:
            return pauses, step
    return pauses, steps[-1] if steps and "say" in steps[-1] else {"say": "ok"}


def cut_short(first_event):
    for choice in (*first_event.get("choices", ()), *first_event.get("candidates", ())):
        choice.pop("finish_reason", None)
        choice.pop("finishReason", None)
    first_event.pop("usage", None)
    yield first_event


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.files.get(self.path)
        self.reply(200, Path(path).read_bytes()) if path else self.reply(404, b"{}")

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        api = next((api for end, api in APIS.items() if self.path.partition("?")[0].endswith(end)), None)
        if not api:
            self.reply(404, b"{}")
            return
        body = json.loads(text)
        tools = list(api.tools(body))
        history = list(api.history(body)) if tools else []  # without tools it is a side call, for a title
        pauses, step = due_steps(history, api.provider)
        login = [self.headers.get(name) for name in ("Authorization", "x-api-key", "x-goog-api-key")]
        if tools:
            self.server.requests.append(
                {"provider": api.provider, "path": self.path, "text": text, "tools": tools, "login": login}
            )
        for pause in pauses:
            self.server.pause(pause)
        step = (tools and self.server.fault(api.provider, body.get("model", ""))) or step
        if status := step.get("http"):
            error = {"type": "error", "code": status, "message": f"scripted failure {status}", **step.get("error", {})}
            self.reply(status, json.dumps({"type": "error", "error": error}).encode(), step.get("headers", {}))
            return
        events = api.events(body, *self.move(api, {"say": "Half an"} if "cut" in step else step, history, tools), step)
        if "cut" in step:
            events = cut_short(next(events))
        if self.path.endswith(":generateContent"):
            self.reply(200, json.dumps(next(events)).encode())
            return
        frames = (
            ("event: {}\n".format(e["type"]) if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events
        )
        self.reply(200, "".join(frames).encode(), {"Content-Type": "text/event-stream", **step.get("headers", {})})

    @classmethod
    def move(cls, api, step, history, tools):
        """What to say, or what to call."""
        if "say" in step:
            return step["say"] * step.get("times", 1) + step.get("then", ""), []
        if "echo" in step:
            return [text for role, text in history if role == "result"][-1] or "(nothing)", []
        if "calls" in step:
            return None, [cls.move(api, each, history, tools)[1][0] for each in step["calls"]]
        if "call" in step:
            wanted, server = step["call"].replace("-", "_"), step.get("server", "subagent")
            ours = (tool for tool in tools if server in tool and tool.replace("-", "_").endswith(wanted))
            return None, [(next(ours, step["call"]), step.get("input", {}))]
        if "write" in step:
            step = step | {"text": step["text"] * step.get("times", 1)}
        return None, [(step["tool"], step["input"]) if "tool" in step else api.native(step)]

    def reply(self, status, data, headers=None):
        try:
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
        except ConnectionError:
            pass  # the CLI was stopped while we paused

    def log_message(self, *_):
        pass


class ScriptedModel(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.failing = {}  # provider: a status or a step that it gets, whatever the script says
        self.files = {}  # URL path: file to serve
        self.held = []  # a name for each request that has reached a hold
        self._holds = defaultdict(threading.Event)
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def _hold(self, name):
        with self._lock:
            return self._holds[name]

    def fault(self, provider, model):
        """A step in `failing` may be for one "model", for so many "times", or "until" some time."""
        fault = self.failing.get(provider, {})
        if isinstance(fault, int):
            return {"http": fault}
        with self._lock:
            if not fault or fault.get("model", "") not in model or time.time() > fault.get("until", float("inf")):
                return None
            fault["times"] = fault.get("times", float("inf")) - 1
            return fault if fault["times"] >= 0 else None

    def pause(self, step):
        if "hold" in step:
            self.held.append(step["hold"])
            self._hold(step["hold"]).wait(300)
        time.sleep(step.get("sleep", 0))

    def release(self, name):
        self._hold(name).set()

    def heard(self, provider=None):
        """Everything that the CLIs sent, as one text."""
        return "\n".join(request["text"] for request in self.requests if provider in (None, request["provider"]))

    def handle_error(self, request, client_address):
        pass  # a request that was cut off when its CLI was stopped

    def close(self):
        for name in list(self._holds):
            self.release(name)
        self.shutdown()
        self.server_close()
