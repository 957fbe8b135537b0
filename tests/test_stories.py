"""Seeing what happened: `show`, `top`, `open`, and the last line of `run`."""

import base64
import json
import re
import time

import pytest
from google.protobuf.json_format import ParseDict
from lab.client import eventually
from lab.model import script
from lab.world import REPOSITORY, SECRET
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from test_hosts import converse, onboard
from test_judging import ACCEPT, reviewed

from subagent_mcp import Redactor

BUILD = "printf '\\033[31mno such module: yaml\\033[0m\\n' >&2; exit 3"


@pytest.mark.parametrize("sandbox", ["on", "off"])
def test_show_tells_why_an_agent_failed(world, provider, host, sandbox):
    world.commit({"build.sh": BUILD})
    steps = script({"sh": "ls"}, {"sh": "sh build.sh"}, {"sh": "cat ~/.ssh/id_rsa"}, "I gave up.")
    terms = {"checks": ["echo 1 failed; false"], "repairs": 0, "allow": ["Bash(sh:*)"], "sandbox": sandbox}
    host.run(steps, name="fix", **terms)
    shown = world.cli("show", "fix").stdout
    failure = "exit 3" if sandbox == "on" or provider != "gemini" else r"\w+"
    assert re.search(rf"sh build.sh .* -> {failure}, [\d.]+s\n +\| no such module: yaml *\n", shown), shown
    assert re.search(r"deny +cat ~/.ssh/id_rsa \[dangerous", shown)
    assert re.search(r"echo 1 failed; false -> exit 1, [\d.]+s\n +\| 1 failed\n", shown)
    assert shown.startswith("fix (")
    assert max(map(len, shown.splitlines())) <= 80
    steps = json.loads(world.cli("show", "fix", "--json").stdout)["steps"]
    assert next(step["outcome"] for step in steps if step["kind"] == "allow") == "done"


def test_no_secret_or_escape_code_is_shown(world, provider):
    key = "sk-" + "a1" * 12
    lines = ["cut -d= -f2 .env", "echo $MY_TOKEN", f"echo {key[:9]}''{key[9:]}", "echo https://me:hunter2@example.test"]
    lines += ["echo $MY_TOKEN | fold -w 6", f"echo {'.' * 70} {key[:9]}''{key[9:]}"]
    world.commit({"job.sh": "\n".join([*lines, r"printf 'DB_PASSWORD=swordfish \033]0;title\007\033[2J END'; exit 1"])})
    world.plant_secrets()
    host = world.serve(env={"MY_TOKEN": "value-of-my-token"})
    terms = {"sandbox": "off", "allow": ["Bash(sh:*)"], "checks": ["sh job.sh"], "repairs": 0}
    agent = host.launch(script({"sh": "sh job.sh"}, {"sh": "base64 .env"}, "done"), **terms)
    host.answer_all(agent, "allow")
    assert SECRET in world.model.heard()
    encoded = base64.b64encode(world.read(".env").encode()).decode()
    for flags in ([], ["--json"], ["--otlp"]):
        shown = world.cli("show", agent, *flags).stdout
        assert not re.search(
            f"{SECRET}|value-|-token|{key[-8:]}|hunter2|swordfish|{encoded}|title|\x1b|u001b", shown
        ), shown
        assert ("END" in shown) == (flags != ["--otlp"])


def test_the_filter_leaves_plain_words_and_no_part_of_a_secret(world, inside, monkeypatch):
    plain = ["production", "packages/subarg", "http://localhost:3000", "eu-central-1"]
    world.write(".env", "".join(f"V{at}={value}\n" for at, value in enumerate(plain)) + "DBPW=database\n")
    world.write("backend/.env", 'B_PASSWORD="correct horse"\r\nDB=postgres://app:hunterTwo@db/app\r\n')
    world.write("apps/web/.env.local", f'SIGNER="-----BEGIN PRIVATE KEY-----\n{"Ab" * 20}\n"\nX=Zq8vLm3Kp0Xw7Rt5Yb2N')
    monkeypatch.setenv("MY_PASSWORD", "red fox 7")
    monkeypatch.setenv("REDIS_URL", "redis://u:inTheUrl@host")
    redact = Redactor(str(world.project))
    for text in (*plain, "data base"):
        assert redact(text, 300) == text
    secrets = ["database", "correct horse", "hunterTwo", "Ab" * 20, "red fox 7", "inTheUrl"]
    for text in (*secrets, "Zq8vLm3Kp0\nE   Xw7Rt5Yb2N", "Zq8vLm3Kp0  │\r\n│ Xw7Rt5Yb2N"):
        assert redact(f"({text})", 300) == "([secret])"
    assert set(redact(f"sk-proj-{'q' * 156}\n" * 40, 300).split()) == {"[secret]"}
    key = "-----BEGIN PRIVATE KEY-----\n" + f"{'Qz' * 32}\n" * 50 + "-----END PRIVATE KEY-----\n"
    assert redact(key, 300) == "[secret]"


def test_a_secret_that_an_agent_quotes_is_in_no_view_and_no_commit(world, standin):
    world.commit({".gitignore": ".env\n"})
    world.plant_secrets()
    quote = {"say": f"The token {SECRET[:9]}", "then": SECRET[9:]}
    done = world.cli("run", "--name", "one", "--branch", "work", script({"sh": "touch a"}, quote))
    views = [["show"], ["show", "--json"], ["logs"]]
    for text in (done.stderr, world.git("log", "work"), *(world.cli(*words, "one").stdout for words in views)):
        assert "The token [secret]" in text
        assert SECRET not in text


@pytest.mark.parametrize("name", ["claude", "gemini", "opencode"])
def test_an_edit_that_the_cli_turns_down_is_shown(world, install, host, name):
    install(name)
    world.commit({"a.txt": "one\n"})
    path = str(world.project / "a.txt")
    agent = host.run(script({"read": path}, {"edit": path, "old": "two", "new": "three"}, "Done."), allow=["Edit"])[
        "id"
    ]
    assert re.search(r"rejected +\S|-> failed", world.cli("show", agent).stdout)


def test_long_text_fills_the_width_and_a_batch_has_no_diff(world, standin, host):
    batch = host.call("launch_agents", tasks=[{"prompt": script("word " * 100), "name": "one"}], wait_s=30)["batch_id"]
    assert world.cli("show", "one").stdout.count("word " * 11) >= 4
    assert "name one of its agents" in world.cli("diff", batch).stderr


@pytest.fixture
def job(world, standin):
    """A batch that has landed, with a dependency, a review and a failure."""
    world.commit()
    world.configure(maxAgentsPerServer=2)
    work = [{"sleep": 0.5}, {"sh": "echo PRIVATE-TEXT > a"}, "PRIVATE-TEXT"]
    tasks = [
        {"name": "core", "prompt": reviewed(*work, reviewer=[{"say": ACCEPT}]), "review": True},
        {"name": "a task with a very long name", "prompt": script({"exit": 1})},
        {"name": "docs", "prompt": script({"sh": "touch b"}, "Add b"), "depends_on": ["core"]},
        {"name": "last", "prompt": script("nothing to do")},
    ]
    plan = world.write("../tasks.json", {"name": "job", "tasks": tasks})
    return world.cli(
        "run", "--tasks", plan, "--branch", "work", "--checks", "true", TRACEPARENT=f"00-{'a' * 32}-{'b' * 16}-01"
    )


def test_a_batch_shows_as_a_timeline_in_80_columns(world, job):
    assert "[docs] finished (4 of 4)" in job.stderr
    assert re.fullmatch(r"job \(\w+\): errored, \d+s, 440 tokens", job.stderr.splitlines()[-1])
    shown = world.cli("show", "job").stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert re.search(r"core +[.=]+ +110 +- +landed \w{7}\n- review of c… +=+ +110", shown)
    assert re.search(r"docs +\.+=+ +110 +- +landed \w{7}\n  waited for core", shown)
    assert re.search(r"a task with a… .* crashed", shown)
    assert "waited for a slot" in shown


def test_the_spans_are_valid_otlp_and_nest_under_the_incoming_trace(world, job):
    text = world.cli("show", "job", "--otlp").stdout
    assert "PRIVATE-TEXT" not in text
    # OTLP's JSON has its ids in hex, where protobuf's own has base64.
    plain = re.sub(r'(?<=Id": ")\w+', lambda found: base64.b64encode(bytes.fromhex(found[0])).decode(), text)
    spans = ParseDict(json.loads(plain), ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    by_id = {span.span_id: span for span in spans}
    parents = {span.name: by_id[span.parent_span_id].name for span in spans[1:]}
    assert (spans[0].name, spans[0].parent_span_id.hex()) == ("invoke_workflow job", "b" * 16)
    assert {span.trace_id.hex() for span in spans} == {"a" * 32}
    assert len(by_id) == len(spans)
    assert parents["invoke_agent core"] == "invoke_workflow job"
    assert parents["execute_tool Bash"] == "invoke_agent docs"
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    facts = {each.key: each.value for each in spans[1].attributes}
    assert (facts["gen_ai.provider.name"].string_value, facts["gen_ai.usage.input_tokens"].int_value) == (
        "anthropic",
        100,
    )
    assert [span.status.code for span in spans if "long name" in span.name] == [2]


@pytest.mark.parametrize("columns", [80, 160])
def test_top_lists_recent_work_by_batch_and_opens_a_log_and_a_diff(world, job, terminal, columns):
    assert "batch of 4" in world.cli("ps", "-a").stdout
    top = terminal("top", columns=columns)
    top.shows("- core")
    top.press("l")
    top.shows("waited for core")
    top.press("q")
    top.shows("l log")
    top.press("j")
    eventually(lambda: re.search(r"> \w+ +- docs", top.screen()))
    top.press("l")
    top.shows("touch b")
    top.press("q")
    top.shows("l log")
    top.press("v")
    top.shows("diff --git a/b b/b")


def test_a_person_can_take_up_an_agents_conversation(world, provider, host, terminal):
    world.commit()
    agent = host.run(script({"sh": "touch made"}, {"say": "AGENT", "then": "-SAID"}), isolation="worktree")["id"]
    copy = host.call("poll_agent", agent_id=agent)["worktree"]
    onboard(world, copy)
    screen = terminal("open", agent, columns=120)
    if provider == "codex":
        screen.shows("Trust and continue")
        time.sleep(1)
        screen.press("Enter")
    screen.shows("AGENT-SAID")
    if provider in ("claude", "codex"):
        screen.type(script({"say": "PERSON", "then": "-HEARD"}))
        screen.shows("PERSON-HEARD")
        time.sleep(1)
        screen.type("/exit")
        screen.shows("exit 0")
        assert host.follow_up(agent, script("again"))["files_changed"] == ["made"]
        assert "PERSON-HEARD" in world.model.requests[-1]["text"]


def test_the_repository_installs_as_a_plugin_and_setup_doubles_nothing(world, install):
    install("claude")
    world.commit()
    source = world.root / "served/plugin.git"
    for path in (REPOSITORY / "subagent_mcp.py", *(REPOSITORY / ".claude-plugin").iterdir()):
        world.write(source / path.relative_to(REPOSITORY), path.read_bytes())
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "plugin"]):
        world.git(*words, cwd=source)
    world.git("config", "--global", f"url.file://{source.parent}/.insteadOf", "https://git.test/")
    for words in (["marketplace", "add", "https://git.test/plugin.git"], ["install", "subagent-mcp@subagent-mcp"]):
        assert world.execute("claude", "plugin", *words).returncode == 0
    settings = json.loads(world.read(world.home / ".claude/settings.json"))
    world.write(
        world.home / ".claude/settings.json", settings | {"permissions": {"allow": ["mcp__plugin_subagent-mcp_agents"]}}
    )
    launch = {"prompt": script({"say": "AGENT", "then": "-SAYS"}), "provider": "claude", "wait_s": 60, "detach": True}
    for _ in ("alone", "beside setup"):
        assert "AGENT-SAYS" in converse(world, "claude", {"call": "launch_agent", "input": launch}, {"echo": True})
        first = world.model.requests[0]
        assert sum(name.endswith("launch_agent") for name in first["tools"]) == 1
        assert first["text"].count('<subagent-mcp state=\\"off') == 1
        assert world.cli("setup", "--approve-tools").returncode == 0
    ours = json.loads(world.read(world.home / ".claude/settings.json"))["hooks"]
    plugin = (
        (REPOSITORY / ".claude-plugin/plugin.json").read_text().replace("plugin:subagent-mcp:agents", "subagent-mcp")
    )
    assert json.loads(plugin)["hooks"] == ours
    assert json.loads(plugin)["version"] in world.cli("--version").stdout
