"""A stand-in for `claude`, for faults and large counts. It follows the same scripts as the model, and also:

{"exit": STATUS}  {"print": TEXT}  {"flood": MEGABYTES, "line": BYTES}  {"spawn": COMMAND}  {"await": FILE}
{"emit": MESSAGE}  {"force": COMMAND} (run without asking)  {"say": TEXT, "result": OTHER_TEXT}
{"limit": SECONDS} (fail with a usage limit)
{"later": STEPS} (for each later run in this folder whose message has no script)
"""

import json
import os
import sys
import time

DECODER = json.JSONDecoder()


def steps_in(text, start):
    steps, end = DECODER.raw_decode(text, start)
    around = text[:start] + text[end:]
    return [step for step in steps if step.get("if", "") in around and step.get("unless", "\0") not in around]


def memory_path():
    return os.path.expanduser("~/standin" + os.getcwd().replace(os.sep, "-"))


def send(**message):
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def is_allowed(tool, given, inbox):
    """An approval may change what is given."""
    request = {"subtype": "can_use_tool", "tool_name": tool, "input": given, "tool_use_id": "call"}
    send(type="control_request", request_id="q", request=request)
    for message in map(json.loads, sys.stdin):
        if message["type"] == "control_response":
            given.update(message["response"]["response"].get("updatedInput", {}))
            return message["response"]["response"]["behavior"] == "allow"
        inbox.append(message)
    sys.exit(0)


def say(text):
    send(type="assistant", session_id="standin", message={"content": [{"type": "text", "text": text}]})


def flood(megabytes, line):
    head, tail = '{"type":"assistant","message":{"content":[{"type":"text","text":"', '"}]}}\n'
    for _ in range(int(megabytes * 2**20) // line):
        sys.stdout.write(head)
        for start in range(0, line, 2**16):
            sys.stdout.write("x" * min(2**16, line - start))
        sys.stdout.write(tail)


def play(steps, inbox):
    """Take steps up to the next answer, and return the result's text."""
    while steps:
        step = steps.pop(0)
        if "say" in step:
            say(text := step["say"] * step.get("times", 1) + step.get("then", ""))
            return step.get("result", text)
        if "write" in step and is_allowed("Write", {"file_path": step["write"], "content": step["text"]}, inbox):
            os.makedirs(os.path.dirname(step["write"]) or ".", exist_ok=True)
            with open(step["write"], "w", encoding="utf-8", newline="") as file:
                file.write(step["text"])
        elif "force" in step or ("sh" in step and is_allowed("Bash", given := {"command": step["sh"]}, inbox)):
            os.system(f"({step.get('force') or given['command']}\n) </dev/null >/dev/null 2>&1")
        elif "tool" in step:
            is_allowed(step["tool"], step["input"], inbox)
        elif "spawn" in step:
            import subprocess

            subprocess.Popen(step["spawn"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        elif "later" in step:
            with open(memory_path(), "w", encoding="utf-8") as file:
                json.dump(step["later"], file)
        elif "limit" in step:
            send(
                type="rate_limit_event", rate_limit_info={"status": "rejected", "resetsAt": time.time() + step["limit"]}
            )
            send(type="result", subtype="success", is_error=True, result="You've hit your limit")
        elif "exit" in step:
            print("the stand-in gave up", file=sys.stderr)
            sys.exit(step["exit"])
        elif "print" in step:
            print(step["print"], flush=True)
        elif "emit" in step:
            send(**step["emit"])
        elif "flood" in step:
            flood(step["flood"], step["line"])
        if step.keys() & {"write", "sh", "tool"}:
            send(type="user", message={"content": [{"type": "tool_result", "tool_use_id": "call"}]})
        while "await" in step and not os.path.exists(step["await"]):
            time.sleep(step.get("every", 0.02))
        time.sleep(step.get("sleep", 0))
    return ""


def main():
    if os.environ.get("CLAUDECODE") or os.environ.get("STANDIN_DIES"):
        print("cannot start here", file=sys.stderr)
        sys.exit(3)
    sys.stdin.reconfigure(encoding="utf-8")
    steps, inbox = [], []
    while message := inbox.pop(0) if inbox else json.loads(sys.stdin.readline() or "null"):
        if message["type"] == "control_request":
            models = [{"value": name, "resolvedModel": f"standin-{name}"} for name in ("sonnet", "opus", "haiku")]
            reply = {"hooks_applied": True, "hook_on_failure_supported": "STANDIN_OLD" not in os.environ}
            response = {"request_id": message["request_id"], "response": {**reply, "models": models}}
            send(type="control_response", response=response)
        elif message["type"] == "user":
            text = message["message"]["content"]
            send(type="command_lifecycle", command_uuid=message["uuid"], state="started")
            if "STANDIN_PROMPTS" in os.environ:
                with open(os.environ["STANDIN_PROMPTS"], "a", encoding="utf-8") as log:
                    log.write(json.dumps(text) + "\n")
            if "SCRIPT:[" in text:
                steps = steps_in(text, text.rindex("SCRIPT:[") + 7)
            elif not steps and os.path.exists(memory_path()):
                with open(memory_path(), encoding="utf-8") as file:
                    steps = json.load(file)
            result = play(steps, inbox)
            result = str(time.time()) if result == "THE TIME" else result
            usage = {"input_tokens": 100, "output_tokens": 10}
            send(type="result", subtype="success", result=result, usage=usage, user_message_uuids=[message["uuid"]])
            if steps and steps[0].get("at_once"):
                play(steps, inbox)


if __name__ == "__main__":
    main()
