"""A plain MCP client, so that tests can also send what no real client would."""

import itertools
import json
import subprocess
import threading
import time
from pathlib import Path


class ToolError(Exception):
    pass


def eventually(condition, seconds=30):
    """Wait until the condition gives something, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


class Client:
    def __init__(self, command, *, cwd, env, stderr, name="test", capabilities=None, revision="2025-11-25"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        self.process = subprocess.Popen(command, cwd=cwd, env=env, **pipes)
        self.messages = []  # all that is not a reply to one of our requests
        self.answers = {}  # method: our result, for requests from the server
        self.last_text = ""
        self.reading = threading.Event()
        self._replies = {}
        self._arrival = threading.Condition()
        self._ids = itertools.count()
        self._is_closed = False
        self.reading.set()
        threading.Thread(target=self._read, daemon=True).start()
        if revision:
            hello = {"protocolVersion": revision, "capabilities": capabilities or {}, "clientInfo": {"name": name}}
            self.greeting = self.request("initialize", hello)["result"]

    def _read(self):
        with self.process.stdout as lines:
            while self.reading.wait() and (line := lines.readline()).endswith(b"\n"):
                message = json.loads(line)
                with self._arrival:
                    if isinstance(message, dict) and "method" not in message and type(message.get("id")) is int:
                        self._replies[message["id"]] = message
                    else:
                        self.messages.append(message)
                    self._arrival.notify_all()
                if isinstance(message, dict) and message.get("method") in self.answers:
                    self.send({"id": message["id"], "result": self.answers[message["method"]]})
        with self._arrival:
            self._is_closed = True
            self._arrival.notify_all()

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def begin(self, method, params=None):
        request_id = next(self._ids)
        self.send({"id": request_id, "method": method, **({} if params is None else {"params": params})})
        return request_id

    def has_reply(self, request_id):
        return request_id in self._replies

    def reply(self, request_id, seconds=180):
        with self._arrival:
            self._arrival.wait_for(lambda: request_id in self._replies or self._is_closed, seconds)
            if request_id not in self._replies:
                raise ConnectionError("the server ended" if self._is_closed else "no reply in time")
            return self._replies.pop(request_id)

    def request(self, method, params=None):
        return self.reply(self.begin(method, params))

    def begin_call(self, tool, /, **arguments):
        return self.begin("tools/call", {"name": tool, "arguments": arguments})

    def result(self, request_id):
        reply = self.reply(request_id)
        assert "result" in reply, reply
        self.last_text = reply["result"]["content"][0]["text"]
        assert len(self.last_text.encode()) <= 24_000
        if reply["result"].get("isError"):
            raise ToolError(self.last_text)
        return json.loads(self.last_text or "{}")

    def call(self, tool, /, **arguments):
        return self.result(self.begin_call(tool, **arguments))

    def cancel(self, request_id):
        self.send({"method": "notifications/cancelled", "params": {"requestId": request_id}})

    def launch(self, prompt, **arguments):
        return self.call("launch_agent", prompt=prompt, **arguments)["agent_id"]

    def run(self, prompt, **arguments):
        """Launch, and return the end record."""
        return only_end(self.call("launch_agent", prompt=prompt, wait_s=120, **arguments))

    def end(self, agent):
        return only_end(self.call("wait", agent_ids=[agent], timeout_s=120))

    def follow_up(self, agent, message, **arguments):
        return only_end(self.call("send_message", agent_id=agent, message=message, wait_s=120, **arguments))

    def parked(self, agent):
        """Wait for the agent's next request, and return it."""
        reply = self.call("wait", agent_ids=[agent], timeout_s=120)
        assert "permission_requested" in reply, reply
        return reply["permission_requested"][0]["pending_permissions"][0]

    def answer_all(self, agent, decision):
        """Answer every request the same way. Returns their summaries and the end record."""
        summaries, reply = [], self.call("wait", agent_ids=[agent], timeout_s=120)
        while "permission_requested" in reply:
            asker = reply["permission_requested"][0]
            summaries.append(asker["pending_permissions"][0]["summary"])
            reply = self.call("respond_permission", agent_id=asker["id"], decision=decision, wait_s=120)
        return summaries, only_end(reply)

    def status(self, agent):
        return self.call("poll_agent", agent_id=agent)["status"]

    def whole(self, agent, part):
        pieces, page = [], {"next_offset": 0}
        while "next_offset" in page:
            page = self.call("poll_agent", agent_id=agent, part=part, offset=page["next_offset"])
            pieces.append(page["text"])
        return "".join(pieces)

    def memory_mb(self, field="VmRSS"):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.reading.set()
        try:
            self.process.stdin.close()
            self.process.wait(10)
        except (OSError, subprocess.TimeoutExpired):
            self.kill()


def only_end(reply):
    assert len(reply.get("finished", ())) == 1, reply
    return reply["finished"][0]
