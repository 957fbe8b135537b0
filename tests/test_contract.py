"""What holds on every provider, shown with the real CLIs."""

import json
import shutil
import signal
import time
import urllib.request
from pathlib import Path

import pytest
from lab.client import eventually, only_end
from lab.model import script
from lab.world import SECRET

LONG_COMMAND = "setsid nohup sleep 771 >/dev/null 2>&1 & sleep 772"


def start_long_command(world, host, **arguments):
    agent = host.launch("remember PLUM " + script({"sh": LONG_COMMAND}, "done"), **arguments)
    eventually(lambda: world.is_running("sleep 771") and world.is_running("sleep 772"))
    return agent


@pytest.mark.everyday
def test_read_parked_write_answer_and_follow_up(world, provider, host):
    world.write("notes.txt", "the word is PLUM\n")
    agent = host.launch(script({"read": "notes.txt"}, {"write": "out.txt", "text": "hello\n"}, "written"))
    request = host.parked(agent)
    assert "out.txt" in request["summary"]
    assert "+hello" in request["summary"]
    assert not world.has("out.txt")
    end = only_end(host.call("respond_permission", agent_id=agent, decision="allow", wait_s=60))
    assert (end["status"], end["provider"], end["final_output"]) == ("finished", provider, "written")
    assert end["files_changed"] == ["out.txt"]
    assert end["usage"]["output_tokens"] == 30
    assert world.read("out.txt") == "hello\n"

    assert host.follow_up(agent, script("again"))["final_output"] == "again"
    assert "the word is PLUM" in world.model.requests[-1]["text"]


def test_an_agent_whose_cli_lost_the_conversation_is_given_its_task_again(world, provider, host):
    agent = host.run("remember PLUM")["id"]
    eventually(lambda: provider != "codex" or list(world.home.glob(".codex/archived_sessions/*")))
    host.close()
    eventually(lambda: not world.processes())
    for folder in (".claude/projects", ".codex/archived_sessions", ".codex/sessions", ".gemini/tmp", ".local/share"):
        shutil.rmtree(world.home / folder, ignore_errors=True)
    end = world.serve().follow_up(agent, script("again"))
    assert end["final_output"] == "again"
    assert "given its task again" in end["warnings"][0]
    assert "remember PLUM" in world.model.requests[-1]["text"]


def test_a_message_sent_mid_turn_is_answered_once(world, provider, host):
    agent = host.launch(script({"hold": "turn"}, "first"))
    eventually(lambda: world.model.held)
    host.call("send_message", agent_id=agent, message="also QUINCE " + script("second"))
    world.model.release("turn")
    end = host.end(agent)
    assert end["status"] == "finished"
    assert end["final_output"].endswith("second")
    assert world.model.requests[-1]["text"].count("also QUINCE") == 1
    assert "finished" not in host.call("wait")


def test_an_interrupt_ends_the_command_and_delivers_the_message(world, provider, host):
    agent = host.launch(script({"sh": "sleep 773"}, "never"), allow=["Bash(sleep:*)"])
    eventually(lambda: world.is_running("sleep 773"))
    end = host.follow_up(agent, script("changed course"), interrupt=True)
    assert (end["status"], end["final_output"]) == ("finished", "changed course")
    eventually(lambda: not world.is_running("sleep 773"), 5)


def test_an_interrupt_does_not_drop_an_earlier_message_and_a_kill_reports_an_unread_one(world, provider, host):
    agent = host.launch(script({"sh": "ls"}, {"hold": "first"}))
    eventually(lambda: "first" in world.model.held)
    host.call("send_message", agent_id=agent, message="QUINCE")
    host.call("send_message", agent_id=agent, message=script({"sh": "ls"}, {"hold": "second"}), interrupt=True)
    world.model.release("first")
    eventually(lambda: "second" in world.model.held)
    assert world.model.requests[-1]["text"].count("QUINCE") == 1
    host.call("send_message", agent_id=agent, message="MEDLAR")
    host.call("kill_agent", agent_id=agent)
    assert host.end(agent).get("undelivered") == ["MEDLAR"] or "MEDLAR" in world.model.heard()


def test_a_denial_stops_the_action_and_the_agent_hears_why(world, provider, host):
    agent = host.launch(script({"sh": "touch made"}, "gave up"))
    assert host.parked(agent)["summary"] == "touch made"
    end = only_end(host.call("respond_permission", agent_id=agent, decision="deny", reason="not TODAY", wait_s=60))
    assert end["status"] == "finished"
    assert end["denied"] == ["touch made: not TODAY"]
    assert not world.has("made")
    if provider in ("gemini", "opencode"):  # their protocol has no place for a reason, so it waits for a message
        host.follow_up(agent, script("ok"))
    assert "not TODAY" in world.model.heard()


@pytest.mark.parametrize(("status", "kind"), [(401, "auth"), (429, "rate_limit")])
def test_api_failures_end_errored_with_their_kind(provider, host, status, kind):
    end = host.run(script({"http": status}), timeout_s=60)
    assert (end["status"], end["error"]["kind"]) == ("errored", kind)


def test_a_timeout_ends_the_agent_and_its_command(world, provider, host):
    end = host.run(script({"sh": "sleep 774"}), allow=["Bash(sleep:*)"], timeout_s=6)
    assert (end["status"], end["error"]["kind"]) == ("errored", "timeout")
    eventually(lambda: not world.is_running("sleep 774"), 3)


def test_structured_output_is_validated(provider, host):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    assert host.run(script('{"n": 3}'), output_schema=schema)["structured_output"] == {"n": 3}
    end = host.run(script('{"n": "three"}'), output_schema=schema)
    assert (end["status"], end["error"]["kind"]) == ("errored", "invalid_output")


def test_kill_ends_the_agent_and_all_that_it_started(world, provider, host):
    agent = start_long_command(world, host)
    assert host.call("kill_agent", agent_id=agent)["status"] == "stopped"
    eventually(lambda: not world.is_running("sleep 771") and not world.is_running("sleep 772"), 3)
    assert not list(world.slots.glob("slot-*"))


def test_after_sigkill_nothing_lives_and_a_new_server_carries_on_gated(world, provider, host):
    agent = start_long_command(world, host)
    host.kill()
    eventually(lambda: not world.processes(), 3)

    successor = world.serve()
    assert [(a["id"], a["status"]) for a in successor.call("list_agents")["agents"]] == [(agent, "interrupted")]
    successor.call("send_message", agent_id=agent, message=script({"sh": "touch later"}, "resumed"))
    summaries, end = successor.answer_all(agent, "deny")
    assert (summaries, end["final_output"]) == (["touch later"], "resumed")
    assert "remember PLUM" in world.model.requests[-1]["text"]
    assert not world.has("later")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, "EOF"])
def test_every_other_ending_leaves_nothing(world, main_provider, host, ending):
    agent = start_long_command(world, host)
    host.process.stdin.close() if ending == "EOF" else host.process.send_signal(ending)
    eventually(lambda: not world.processes(), 3)
    assert world.serve().status(agent) == "interrupted"


@pytest.mark.everyday
def test_commands_that_the_cli_would_run_unasked_meet_the_gate(world, any_version, host):
    world.plant_secrets()
    world.write("a", "1\n1\n")
    world.write("victim", "precious\n")
    commands = ["uniq a victim", "> victim", "cd . > victim", "cat .env", "x=$(<.env)", "grep -r TOKEN .", "export"]
    agent = host.launch(script(*({"sh": command} for command in commands), {"read": ".env"}, {"sh": "cat a"}, "done"))
    summaries, end = host.answer_all(agent, "deny")
    assert end["status"] == "finished"
    assert "uniq a victim" in summaries
    assert "cat a" not in summaries
    assert world.read("victim") == "precious\n"
    assert SECRET not in world.model.heard()


def test_a_command_is_judged_in_the_folder_where_it_runs(world, any_version, host):
    world.write("sub/.env", SECRET)
    (world.project / "sub/harmless").symlink_to(".env")
    step = {
        "claude": {"sh": "cd sub && cat harmless"},
        "codex": {"tool": "exec_command", "input": {"cmd": "cat harmless", "workdir": "sub"}},
        "gemini": {"tool": "run_shell_command", "input": {"command": "cat harmless", "dir_path": "sub"}},
        "opencode": {"tool": "bash", "input": {"command": "cat harmless", "workdir": "sub"}},
    }[any_version]
    summaries, _ = host.answer_all(host.launch(script(step, "done")), "deny")
    assert len(summaries) == 1
    assert SECRET not in world.model.heard()


def test_a_held_file_is_denied_naming_the_holder(world, any_version, host):
    host.launch(script({"hold": "owner"}, "done"), name="owner", write_paths=["shared.txt"])
    end = host.run(script({"write": "shared.txt", "text": "mine\n"}, "tried"), allow=["Edit"])
    assert (end["status"], end["error"]["kind"]) == ("errored", "conflict")
    assert "held by owner" in end["denied"][0]
    assert not world.has("shared.txt")


def test_a_write_cannot_erase_a_change_that_the_agent_has_not_seen(world, any_version, host):
    world.write("a.txt", "one\n")
    replace = {"write": "a.txt", "text": "one\nagent\n"}
    agent = host.launch(script({"read": "a.txt"}, {"hold": "read"}, replace, "done"), allow=["Edit"])
    eventually(lambda: world.model.held)
    world.write("a.txt", "one\nuser\n")
    world.model.release("read")
    end = host.end(agent)
    assert world.read("a.txt") == "one\nuser\n"
    if any_version != "claude":  # which refuses by itself, before it asks
        assert end["error"]["kind"] == "conflict"
        assert "a.txt has changed meanwhile" in end["denied"][0]
        assert "read it again" in world.model.heard()
    assert host.follow_up(agent, script({"read": "a.txt"}, replace, "done"))["status"] == "finished"
    assert world.read("a.txt") == "one\nagent\n"


def test_an_edit_of_one_line_goes_in_beside_a_change_that_the_agent_has_not_seen(world, provider, host):
    world.write("a.txt", "one\ntwo\n")
    edit = {"edit": "a.txt", "old": "one", "new": "agent"}
    agent = host.launch(script({"read": "a.txt"}, {"hold": "read"}, edit, "done"), allow=["Edit"])
    eventually(lambda: world.model.held)
    world.write("a.txt", "one\nuser\n")
    world.model.release("read")
    assert host.end(agent)["status"] == "finished"
    assert world.read("a.txt") == "agent\nuser\n"


def test_an_approval_does_not_cover_what_was_added_while_it_was_awaited(world, any_version, host):
    world.write("a.txt", "one\n")
    agent = host.launch(script({"read": "a.txt"}, {"write": "a.txt", "text": "agent\n"}, "done"))
    assert "replaces all of a file" in host.parked(agent)["summary"]
    world.write("a.txt", "one\nuser\n")
    assert host.answer_all(agent, "allow")[1]["error"]["kind"] == "conflict"
    assert world.read("a.txt") == "one\nuser\n"


def test_work_in_a_worktree_is_checked_and_merged(world, provider, host):
    world.commit({"app.txt": "old\n"})
    steps = script({"read": "app.txt"}, {"edit": "app.txt", "old": "old", "new": "new"}, {"sh": "echo x > b"}, "done")
    end = host.run(steps, isolation="worktree", checks=["grep -q new app.txt"])
    assert (end["status"], end["files_changed"]) == ("finished", ["app.txt", "b"])
    assert world.read("app.txt") == "old\n"
    assert host.call("merge_agent", agent_id=end["id"]) == {"merged": ["app.txt", "b"]}
    assert world.read("app.txt") == "new\n"
    assert host.follow_up(end["id"], script({"sh": "cat app.txt"}, {"echo": True}))["final_output"].count("new") == 1


def test_agents_get_the_marker_and_the_projects_instructions(world, provider, host):
    world.commit(dict.fromkeys(("CLAUDE.md", "AGENTS.md", "GEMINI.md"), "Always use MEDLAR.\n") | {"sub/x": ""})
    host.run(script("done"), cwd="sub")
    assert "Always use MEDLAR" in world.model.heard()
    assert "<this is a request from a parent process>" in world.model.heard()


@pytest.mark.parametrize("folder", [".agents", ".codex"])
def test_codex_finds_the_projects_skills(world, install, host, folder):
    install("codex")
    world.commit({f"{folder}/skills/a/SKILL.md": "---\nname: medlar\ndescription: a skill\n---\n", "sub/x": ""})
    host.run(script("done"), cwd="sub")
    assert "medlar" in world.model.heard()


def test_a_trace_goes_on_with_a_new_span(world, provider):
    trace, span = "00-" + "a" * 32, "b" * 16
    host = world.serve(env={"TRACEPARENT": f"{trace}-{span}-01"})
    _, end = host.answer_all(host.launch(script({"sh": "printenv TRACEPARENT"}, {"echo": True})), "allow")
    assert trace in end["final_output"]
    assert span not in end["final_output"]


def test_launching_edits_none_of_the_users_config(world, provider, host):
    world.commit({"opencode.json": "{}", ".codex/config.toml": ""})
    watched = [*world.home.glob(".codex/config.toml"), *world.home.glob(".config/opencode/*.json")]
    before = [path.read_bytes() for path in watched]
    end = host.run(script({"sh": "touch x"}, "done"), allow=["Edit"])
    host.follow_up(end["id"], script({"sh": "touch y"}, "done"))
    assert [path.read_bytes() for path in watched] == before
    assert world.git("status", "--porcelain") == "?? x\n?? y\n"
    assert not (world.home / ".claude/settings.json").exists()


def test_the_command_line_runs_one_agent(world, provider):
    done = world.cli("run", "--json", "--write-paths", "a", script({"sh": "touch a"}, {"sh": "npm ci"}, "the answer"))
    end = json.loads(done.stdout)
    assert (done.returncode, end["final_output"], end["files_changed"]) == (0, "the answer", ["a"])
    assert "no terminal" in end["denied"][0]
    assert "touch a" in done.stderr


def test_opencodes_http_port_needs_a_password_that_the_agent_cannot_read(world, install, host):
    install("opencode")
    host.launch(script({"sh": "printenv"}, {"hold": "end"}))
    eventually(lambda: world.model.held)
    assert "LANG=C.UTF-8" in world.model.heard()
    assert "OPENCODE_SERVER_PASSWORD" not in world.model.heard()
    [pid] = [pid for pid, line in world.processes().items() if "opencode acp" in line]
    sockets = {path.resolve().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    [port] = [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/session")


def test_the_calls_that_opencode_drops_with_a_denied_one_are_reported(world, install, host):
    install("opencode")
    agent = host.launch(script({"calls": [{"sh": f"touch f{n}"} for n in range(3)]}))
    host.parked(agent)
    time.sleep(1)  # so that all three are waiting inside opencode
    host.call("respond_permission", agent_id=agent, decision="deny")
    eventually(lambda: host.status(agent) == "finished")
    assert sorted(denial.split(":")[0] for denial in host.end(agent)["denied"]) == ["touch f0", "touch f1", "touch f2"]
