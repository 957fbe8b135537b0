"""The commands that a person uses beside a running server, some of them in a real terminal."""

import json
import socket

import pytest
from lab.client import eventually
from lab.model import script

import subagent_mcp as product

ESCAPES = "\x1b]0;owned\x07\x1b[2J\u202e"


@pytest.mark.parametrize("columns", [80, 160])
def test_top_shows_every_server_and_a_key_answers_a_request(world, standin, terminal, columns):
    one, other = world.serve(), world.serve()
    one.launch(script({"sh": "ls"}, {"await": "never"}), name="builder", write_paths=["src/a.py"])
    other.launch(script({"sh": f"touch yes # {ESCAPES}"}, {"sh": "touch no"}, "done"), name="asker")
    top = terminal("top", columns=columns)
    screen = top.shows("asks: touch yes # \\x1b]0;owned\\x07\\x1b[2J\\u202e")
    assert all(word in screen for word in ("builder", "processing", "standin-sonnet", "holds: src/a.py", "TOKENS"))
    top.press("a")
    top.shows("asks: touch no")
    top.press("d")
    eventually(lambda: other.status("asker") == "finished")
    assert other.end("asker")["denied"]
    assert world.has("yes")
    assert not world.has("no")
    top.press("q")
    top.shows("exit 0")


def test_top_kills_only_the_agent_that_it_named(world, standin, host, terminal):
    host.launch(script({"await": "never"}), name="keeper")
    host.launch(script({"await": "go"}, "done"), name="target")
    top = terminal("top")
    top.shows("target")
    top.press("j")
    eventually(lambda: any(line.startswith(">") and "target" in line for line in top.screen().splitlines()))
    top.press("x")
    top.shows("press x again to kill target")
    world.write("go", "")
    top.shows("finished")
    top.press("x")
    top.shows("q quit")
    assert host.status("keeper") == "processing"
    top.press("j")
    eventually(lambda: any(line.startswith(">") and "keeper" in line for line in top.screen().splitlines()))
    top.press("x")
    top.shows("kill keeper")
    top.press("x")
    assert host.end("keeper")["status"] == "stopped"


def test_approve_needs_a_terminal_and_lifts_an_irreversible_request(world, standin, host, terminal):
    world.commit()
    world.write("README.md", "uncommitted")
    host.parked(host.launch(script({"sh": "git restore ."}, "done"), name="a"))
    refused = world.cli("approve", "a", stdin="y\n")
    assert refused.returncode == 1
    assert "terminal" in refused.stderr
    window = terminal("approve", "a")
    assert "git restore ." in window.shows("Allow?")
    window.press("y", "Enter")
    window.shows("exit 0")
    assert host.end("a")["status"] == "finished"
    assert world.read("README.md") == "hello\n"


def test_run_asks_at_a_terminal(world, standin, terminal):
    window = terminal("run", script({"sh": "touch yes"}, {"sh": "touch no"}, "the answer" + ESCAPES))
    window.shows("Allow?")
    window.press("y", "Enter")
    window.shows("    touch no")
    window.press("Enter")
    assert "the answer\\x1b]0" in window.shows("exit 0")
    assert world.has("yes")
    assert not world.has("no")


def test_ps_deny_logs_and_kill_reach_another_servers_agent(world, standin, host):
    agent = host.launch(script({"sh": "ssh " + ESCAPES}, {"await": "never"}), name="far")
    host.parked(agent)
    assert [row["id"] for row in json.loads(world.cli("ps", "--json", cwd="/").stdout)] == [agent]
    shown = [world.cli(*words).stdout for words in (["ps"], ["deny", "far", "--reason", "NO"], ["logs", "far"])]
    assert all("ssh \\x1b" in text and "\x1b" not in text for text in shown)
    assert world.cli("kill", agent, cwd="/").stdout == f"{agent}: stopped\n"
    assert "stopped: it was killed" in world.cli("logs", "-f", "far").stdout
    assert world.cli("ps").stdout == "no agents are running\n"


def test_run_shows_a_command_while_it_runs(world, standin, terminal):
    terminal("run", "--allow", "Bash", script({"sh": "sleep 600"})).shows("] sleep 600")


def test_run_shows_why_a_check_failed(world, standin):
    done = world.cli("run", "--checks", "echo BOOM$((1 + 1)); false", script("done"))
    assert done.returncode == 1
    assert "] repair: The check" in done.stderr
    assert "] | BOOM2" in done.stderr


def test_send_continues_an_ended_agent_and_reaches_a_live_one(world, standin, host):
    world.cli("run", "--name", "ended", script("one"))
    done = world.cli("send", "ended", "-", stdin=script("two"))
    assert (done.returncode, done.stdout) == (0, "two\n")
    agent = host.launch(script({"await": "go"}, "one"))
    assert world.cli("send", agent, script("two")).stdout == f"{agent}: sent\n"
    world.write("go", "")
    assert host.end(agent)["final_output"].endswith("two")


def test_kill_takes_an_interrupted_agent_off_the_list(world, standin, host):
    agent = host.launch(script({"await": "never"}))
    host.kill()
    assert world.cli("kill", agent).stdout == f"{agent}: stopped\n"
    assert world.serve().call("list_agents")["agents"] == []


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["run", "--write-paths", "src,docs", "x"], "give each path by itself"),
        (["run", "--output-schema", "schema.json", "x"], "$(cat FILE)"),
        (["explain", "Bash", "npm ci"], "subagent-mcp trust"),
    ],
)
def test_a_common_slip_gets_a_hint(world, standin, words, hint):
    world.commit({"src/a": "", ".claude/settings.json": {"permissions": {"allow": ["Bash(npm test:*)"]}}})
    done = world.cli(*words)
    assert hint in done.stdout + done.stderr


def test_the_channel_to_a_server_is_closed_to_others(world, standin, host):
    agent = host.launch(script({"await": "never"}))
    [contact] = world.slots.glob("owner-*")
    assert (world.slots.stat().st_mode & 0o777, contact.stat().st_mode & 0o777) == (0o700, 0o600)
    with socket.socket(socket.AF_UNIX) as visitor:
        visitor.connect(json.loads(contact.read_text())["address"])
        request = {"id": 1, "method": "kill", "params": {"secret": "guess", "agent_id": agent}}
        visitor.sendall(json.dumps(request).encode() + b"\n")
        assert visitor.recv(99) == b""
    assert host.status(agent) == "processing"
    world.slots.chmod(0o777)
    assert "not private" in world.cli("ps").stderr


def test_every_command_has_help_and_a_failure_is_one_line(world):
    listing = world.cli("--help").stdout
    for name in (*product.COMMANDS, "hook"):
        assert name in listing
        assert world.cli(name, "--help").stdout.startswith(f"usage: subagent-mcp {name}")
    assert world.cli("--version").stdout == f"subagent-mcp {product.__version__}\n"
    for words in (["nonsense"], ["run"], ["logs", "nobody"], ["route", "codng"], ["run", "--tasks", "no"], ["top"]):
        done = world.cli(*words)
        assert done.returncode
        assert done.stderr.startswith("subagent-mcp: ")
        assert done.stderr.count("\n") == 1
