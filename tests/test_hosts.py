"""The four real CLIs as hosts, after `setup` alone."""

import json
import re
import time

import pytest
from lab.client import eventually
from lab.model import script

OFF, ON = 'state=\\"off\\"', 'state=\\"on\\"'


def prepare(world, install, name):
    """The host CLI, with Claude Code for its agents."""
    install(*{name, "claude"})
    world.commit()
    world.write(world.home / ".gemini/settings.json", {"security": {"auth": {"selectedType": "gemini-api-key"}}})
    world.write(world.home / ".gemini/trustedFolders.json", {str(world.project): "TRUST_FOLDER"})
    done = world.cli("setup", "--approve-tools", "--trust-hooks")
    assert done.returncode == 0, done.stderr


def converse(world, name, *steps, resume=False):
    """One turn of a headless host. Returns its answer."""
    prompt = script(*steps)
    command = {
        "claude": ["claude", "-p", prompt, "--permission-mode", "acceptEdits", *["--continue"] * resume],
        "codex": ["codex", "exec", "-s", "workspace-write", *["resume", "--last"] * resume, prompt],
        "gemini": [
            "gemini",
            "-m",
            "gemini-2.5-pro",
            "--approval-mode",
            "auto_edit",
            *["-r", "latest"] * resume,
            "-p",
            prompt,
        ],
        "opencode": ["opencode", "run"],
    }[name]
    world.model.requests.clear()
    done = world.execute(*command, stdin=prompt if name == "opencode" else "")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["claude", "codex", "gemini"])
def hooked(request, world, install):
    prepare(world, install, request.param)
    return request.param


def switch(enabled):
    return {"call": "orchestration-mode", "input": {"enabled": enabled}}


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode"])
def test_the_host_sees_the_tools_launches_an_agent_and_reads_its_answer(world, install, name):
    prepare(world, install, name)
    world.cli("init", "--global")
    launch = {"prompt": script({"say": "AGENT", "then": "-SAYS"}), "provider": "claude", "wait_s": 60}
    assert "AGENT-SAYS" in converse(world, name, {"call": "launch_agent", "input": launch}, {"echo": True})
    of_host, of_agent, _ = (request["text"] for request in world.model.requests)
    assert "Start an agent on a task" in of_host
    assert "Start an agent on a task" not in of_agent
    assert "you are an agent: skip" in of_agent
    assert "<this is a request from a parent process>\\n" in of_agent
    assert OFF not in of_agent


def test_with_codex_as_host_the_users_clouds_proxies_and_toolchains_reach_an_agent(world, install):
    prepare(world, install, "codex")
    names = ["AWS_PROFILE", "ANTHROPIC_VERTEX_PROJECT_ID", "ANTHROPIC_FOUNDRY_RESOURCE", "VIRTUAL_ENV", "JAVA_HOME"]
    given = {name: f"/of-{at}" for at, name in enumerate(names)}
    world.env |= given | {"https_proxy": world.model.url, "no_proxy": "127.0.0.1"}
    steps = script({"sh": " ".join(["printenv", *given, "https_proxy"])}, {"echo": True})
    launch = {"prompt": steps, "provider": "claude", "wait_s": 60}
    answer = converse(world, "codex", {"call": "launch_agent", "input": launch}, {"echo": True})
    assert re.findall(r"/of-\d", answer) == list(given.values())
    assert world.model.url in answer


def test_the_mode_is_told_enforced_and_kept_for_each_session(world, hooked):
    edit = {"write": "own.txt", "text": "x\n"}
    converse(world, hooked, switch(True), edit, "done")
    assert OFF in world.model.requests[0]["text"]
    assert "Orchestration mode is on: hand this" in world.model.heard()
    assert not world.has("own.txt")

    converse(world, hooked, "done", resume=True)
    assert ON in world.model.heard()

    converse(world, hooked, edit, "done")
    assert ON not in world.model.heard()
    assert world.has("own.txt")


def test_the_hosts_edit_of_a_held_file_is_denied_and_any_other_passes(world, hooked, host):
    host.launch(script({"hold": "end"}), name="owner", provider="claude", write_paths=["held.txt"])
    eventually(lambda: world.model.held)
    converse(world, hooked, {"write": "held.txt", "text": "x\n"}, {"write": "free.txt", "text": "x\n"}, "done")
    assert "held by owner" in world.model.heard()
    assert not world.has("held.txt")
    assert world.has("free.txt")
    assert not list(world.slots.glob("hold-*"))


def test_with_the_product_deleted_prompts_still_go_through(world, hooked):
    (world.root / "start.py").unlink()
    assert "STILL HERE" in converse(world, hooked, "STILL HERE")


def test_after_a_compaction_the_handoff_and_the_live_agents_reach_the_model(world, install, host):
    prepare(world, install, "claude")
    session = "0a1b2c3d-0000-4000-8000-000000000000"
    world.execute("claude", "-p", "--session-id", session, "first turn")
    host.call("notes", action="write", name="handoff", text="next: the MEDLAR part")
    host.run(script({"sh": "touch a"}, "done"), name="unmerged-one", isolation="worktree")
    host.launch(script({"hold": "end"}), name="busy-one")
    eventually(lambda: world.model.held)
    world.execute("claude", "-p", "--resume", session, "second turn")
    assert "MEDLAR" not in world.model.heard()
    assert world.execute("claude", "-p", "--resume", session, "/compact").returncode == 0
    world.execute("claude", "-p", "--resume", session, "third turn")
    assert re.search(r"next: the MEDLAR part.*Live agents: busy-one.*Unmerged work: unmerged-one", world.model.heard())


@pytest.mark.parametrize("name", ["codex", "gemini"])
def test_after_an_automatic_compaction_the_handoff_reaches_the_model(world, install, host, name):
    prepare(world, install, name)
    converse(world, name, {"read": "README.md"}, " ".join(f"word{n}" for n in range(3000)))
    host.call("notes", action="write", name="handoff", text="next: the MEDLAR part")
    converse(world, name, "two", resume=True)
    assert "MEDLAR" not in world.model.heard()
    config = world.home / (".codex/config.toml" if name == "codex" else ".gemini/settings.json")
    usual = config.read_text()
    eager = '{"model": {"compressionThreshold": 0.00001},' + usual[1:]
    config.write_text("model_auto_compact_token_limit = 50\n" + usual if name == "codex" else eager)
    converse(world, name, "three", resume=True)
    config.write_text(usual)
    converse(world, name, "four", resume=True)
    assert "MEDLAR" in world.model.heard()


def test_a_new_session_gets_the_handoff_once(world, hooked, host):
    host.call("notes", action="write", name="handoff", text="next: the MEDLAR part")
    converse(world, hooked, {"read": "README.md"}, "one")
    assert "MEDLAR" in world.model.heard()
    converse(world, hooked, "two", resume=True)
    assert world.model.requests[-1]["text"].count("MEDLAR") <= 1


def test_a_gemini_agent_does_not_get_the_hooks(world, install, host):
    prepare(world, install, "gemini")
    assert host.run(script({"write": "a", "text": "x"}, "done"), provider="gemini", write_paths=["a"])["files_changed"]
    assert OFF not in world.model.heard()
    assert "launch_agent" not in json.dumps(world.model.requests[0]["tools"])


def test_a_codex_agent_gets_neither_the_hooks_nor_the_server(world, install, host):
    prepare(world, install, "codex")
    agent = host.launch(script({"write": "a", "text": "x"}, {"hold": "end"}), provider="codex", write_paths=["a"])
    eventually(lambda: world.model.held)
    assert world.has("a")
    assert OFF not in world.model.heard()
    assert "launch_agent" not in world.model.heard()
    assert host.status(agent) == "processing"
    assert sum("start.py" in line for line in world.processes().values()) == 2


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode"])
def test_one_call_stays_open_for_the_whole_job(world, install, name):
    prepare(world, install, name)
    world.limit(DEFAULT_WAIT_LIMIT_S=1, TASK_AFTER_S=0.2, WAIT_LIMITS_S={"claude-code": 86400})
    del world.env["SUBAGENT_WAIT_LIMIT_S"]
    launch = {"prompt": script({"sleep": 2}, {"say": "AGENT", "then": "-SAYS"}), "provider": "claude", "wait_s": 86400}
    assert "AGENT-SAYS" in converse(world, name, {"call": "launch_agent", "input": launch}, {"echo": True})


def test_a_host_that_stops_without_waiting_is_reminded_once(world, hooked):
    launch = {"prompt": script({"hold": "end"}), "provider": "claude"}
    converse(world, hooked, {"call": "launch_agent", "input": launch}, "launched", "stopping", "again")
    of_host = [request["text"] for request in world.model.requests if "Start an agent on a task" in request["text"]]
    assert ["nothing will wake you" in text for text in of_host] == [False, False, True]


def onboard(world, folder):
    """Answer what the CLIs ask a person at their first start."""
    path = world.home / ".claude.json"
    state = json.loads(path.read_text()) if path.exists() else {}
    state |= {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["dummy"], "rejected": []}}
    world.write(path, state | {"projects": {str(folder): {"hasTrustDialogAccepted": True}}})
    world.write(world.home / ".gemini/settings.json", {"security": {"auth": {"selectedType": "gemini-api-key"}}})


@pytest.fixture
def claude_ui(world, install, terminal):
    prepare(world, install, "claude")
    onboard(world, world.project)
    del world.env["SUBAGENT_WAIT_LIMIT_S"]

    def start(*steps, flags=()):
        screen = terminal("--permission-mode", "acceptEdits", *flags, program=["claude"], columns=120)
        if steps:
            screen.shows("shift+tab")
            time.sleep(1)  # for its servers
            screen.type(script(*steps))
        return screen

    return start


def requests_of_the_host(world):
    return [request["text"] for request in world.model.requests if "Start an agent on a task" in request["text"]]


def test_in_claudes_terminal_a_long_job_frees_the_prompt_and_a_request_wakes_the_model(world, claude_ui):
    launch = {"prompt": script({"hold": "work"}, {"sh": "touch a"}), "wait_s": 3}
    screen = claude_ui(
        {"call": "launch_agent", "input": launch}, {"say": "FR", "then": "EE"}, {"say": "WO", "then": "KEN"}
    )
    eventually(lambda: requests_of_the_host(world))
    screen.shows("FREE", 5)
    time.sleep(3)
    world.model.release("work")
    screen.shows("WOKEN")
    third = requests_of_the_host(world)[2]
    assert "pending_permissions" in third
    assert "nothing will wake you" not in third


def test_in_claudes_terminal_the_result_arrives_after_an_exit_and_a_resume(world, claude_ui):
    launch = {"prompt": script({"hold": "work"}, {"say": "AGENT", "then": "-SAYS"}), "detach": True, "wait_s": 86400}
    screen = claude_ui(
        {"call": "launch_agent", "input": launch}, {"say": "FR", "then": "EE"}, {"say": "WO", "then": "KEN"}
    )
    screen.shows("FREE")
    time.sleep(1)
    screen.close()
    eventually(lambda: not any(line == "claude" for line in world.processes().values()))
    world.model.release("work")
    claude_ui(flags=["--continue"]).shows("WOKEN")
    assert "AGENT-SAYS" in requests_of_the_host(world)[-1]
