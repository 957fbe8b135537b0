"""Each call in docs/recipes.md, and each MCP prompt, with a script added to its words."""

import json
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import need
from lab.client import eventually, only_end
from lab.model import script
from lab.projects import python_project
from lab.world import REPOSITORY, TOOLS

KEYS = "src/cachetools/keys.py"


def recipe(title):
    text = (REPOSITORY / "docs/recipes.md").read_text()
    tool, call = re.search(rf"(?s)## {title}\n.*?```jsonc\n// (\w+)\n(.*?)```", text).groups()
    return tool, json.loads(re.sub(r"(?m)^ *//.*", "", call))


def prompted(host, name, blanks):
    """The call that a slash command asks for, as a model would fill it in."""
    reply = host.request("prompts/get", {"name": name, "arguments": {"request": "my wish"}})
    text = reply["result"]["messages"][0]["content"]["text"]
    assert "my wish" in text
    tool, call = re.search(r"call (\w+) with:\n(.*)", text).groups()
    return tool, json.loads(re.sub(r"<([^<>]+)>", lambda blank: blanks.get(blank[1], blank[1]), call))


def acting(task, *steps):
    return task | {"prompt": task.get("prompt", "") + "\n" + script(*steps)}


@pytest.fixture
def project(world):
    """A real one, with an uncommitted edit and its environment active."""
    python_project(world, world.project / ".venv")
    world.env["PATH"] = f"{world.project}/.venv/bin:{world.env['PATH']}"


def test_fix_a_bug(world, project, both, host):
    right = world.read(KEYS)
    world.write(KEYS, right.replace("_HashedTuple(args)", "_HashedTuple(args[1:])"))
    assert world.execute("python3", "-m", "unittest").returncode
    tool, call = recipe("Fix a bug")
    steps = [{"sh": "python3 -m unittest"}, {"sh": rf"sed -i 's/\[1:\]//' {KEYS}"}, "Fixed."]
    assert only_end(host.call(tool, **acting(call, *steps)))["status"] == "finished"
    assert world.read(KEYS) == right
    assert world.cli("undo", "fix").returncode == 0
    assert "[1:]" in world.read(KEYS)


def test_get_a_second_opinion(world, project, both, host):
    world.write(KEYS, world.read(KEYS) + "TAX = 7\n")
    for tool, call in (
        recipe("Get a second opinion"),
        prompted(host, "review", {"a vendor that is not yours": "codex"}),
    ):
        steps = [{"sh": "git diff HEAD"}, {"sh": "python3 -m unittest"}, '{"findings": []}']
        end = only_end(host.call(tool, **acting(call, *steps)))
        assert (end["status"], end["provider"], end.get("denied")) == ("finished", "codex", None)
    assert "+TAX = 7" in world.model.heard()


@pytest.mark.parametrize("source", ["recipe", "prompt"])
def test_split_a_feature(world, project, both, host, source):
    blanks = {"the test command": "python3 -m unittest", "branch": "discounts"}
    tool, call = recipe("Split a feature") if source == "recipe" else prompted(host, "split", blanks)
    call["tasks"] = [acting(task, {"sh": f"echo 1 > src/new_{task['name']}.py"}, "Done.") for task in call["tasks"]]
    assert len(host.call(tool, **call)["landed"]) == len(call["tasks"])
    world.git("merge", "discounts")
    assert all(world.has(f"src/new_{task['name']}.py") for task in call["tasks"])


def test_the_rivals_prompt(world, project, both, host):
    tool, call = prompted(host, "rivals", {"the test command": "python3 -m unittest"})
    call["tasks"] = [acting(task, {"sh": f"seq {3 - at} > n"}, "Done.") for at, task in enumerate(call["tasks"])]
    host.call("merge_agent", agent_id=host.call(tool, **call)["winner"])
    assert world.read("n") == "1\n"


@pytest.mark.slow
def test_migrate_forty_packages_overnight(world, project, both, host):
    tool, call = recipe("Migrate forty packages overnight")
    names = [f"p{number}" for number in range(40)]
    world.git("add", *(world.write(f"packages/{name}/log.py", "old\n") for name in names))
    world.git("commit", "-qm", "Add the packages")
    tasks = (json.loads(json.dumps(call["tasks"][0]).replace("billing", name)) for name in names)
    call["tasks"] = [
        acting(task, {"sh": f"sed -i s/old/new/ {task['write_paths'][0]}/log.py"}, "Moved.") for task in tasks
    ]
    host.call(tool, **call)
    host.close()
    assert world.cli("wait", "migration").returncode == 0
    assert len(world.git("log", "--oneline", "main..new-logging").splitlines()) == 40
    assert world.cli("show", "migration").stdout.count("landed") >= 40


@pytest.fixture
def site(world):
    for page in ("index.html", "cart/index.html"):
        world.write(f"../site/{page}", '<h1>Shop</h1><div style="width:900px;background:red">Too wide</div>')
    handler = partial(SimpleHTTPRequestHandler, directory=world.root / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_audit_a_ui(world, project, main_provider, host, site):
    server, browser = TOOLS / "browser/node_modules/.bin/playwright-mcp", shutil.which("chromium")
    need(server.exists() and browser, "Playwright's MCP server and Chromium")
    words = ["--headless", "--isolated", "--no-sandbox", "--executable-path", browser, "--allowed-origins", site]
    world.add_server(main_provider, "playwright", {"command": str(server), "args": words})
    blanks = {"the user's browser server": "playwright"}
    tool, call = recipe("Audit a UI") if main_provider == "claude" else prompted(host, "audit", blanks)
    views = [(route, size) for route in ("/", "/cart/") for size in ((375, 667), (1280, 800))]
    steps = []
    for route, (width, height) in views:
        calls = {"navigate": {"url": site + route}, "resize": {"width": width, "height": height}, "take_screenshot": {}}
        steps += [{"call": f"browser_{name}", "server": "playwright", "input": given} for name, given in calls.items()]

    def report_what_was_seen(*_):
        files = list(dict.fromkeys(re.findall(r"\.playwright-mcp/[\w.-]+\.png", world.model.requests[-1]["text"])))
        found = (
            {"route": r, "viewport": str(s), "problem": "wide", "screenshot": f} for (r, s), f in zip(views, files)
        )
        return {"say": json.dumps({"findings": list(found)})} if len(files) == len(views) else None

    world.model.fault = report_what_was_seen
    findings = only_end(host.call(tool, **acting(call, *steps)))["structured_output"]["findings"]
    widths = [int.from_bytes((world.project / each["screenshot"]).read_bytes()[16:20], "big") for each in findings]
    assert widths == [375, 1280, 375, 1280]
    assert world.model.requests[-1]["text"].count("iVBORw0KGgo") >= 4
    assert world.git("status", "--short") == " M README.rst\n"
    eventually(lambda: "chromium" not in " ".join(world.processes().values()))


def test_the_prompts_are_slash_commands_in_claude_code(world, install, host):
    install("claude")
    assert [each["name"] for each in host.request("prompts/list")["result"]["prompts"]] == [
        "review",
        "rivals",
        "split",
        "audit",
    ]
    assert "did you mean" in host.request("prompts/get", {"name": "reveiw"})["error"]["message"]
    world.cli("setup")
    world.execute("claude", "-p", "/mcp__subagent-mcp__review the cart")
    assert "Get a second opinion on the current diff" in world.model.heard()
    assert "the cart" in world.model.heard()
