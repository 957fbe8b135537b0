"""Processes, hangs and lost results."""

import os
import signal
import sys
import time

import pytest
from conftest import need
from lab.client import ToolError, eventually, only_end
from lab.model import script
from soak import Soak

import subagent_mcp as product

BLOCKED = script({"await": "go", "every": 0.2}, "done")


def fill_cap(world, host):
    world.configure(globalConcurrentSubagents=10)
    return [host.launch(script({"await": f"go{n}", "every": 0.2}, "done")) for n in range(10)]


def pid_of(world, words):
    return eventually(lambda: [pid for pid, line in world.processes().items() if words in line])[-1]


def test_signed_out_ends_errored_as_auth(world, main_provider):
    world.write(world.home / ".codex/config.toml", "")
    del world.env["ANTHROPIC_API_KEY"]
    end = world.serve().run("x")
    assert (end["status"], end["error"]["kind"]) == ("errored", "auth")
    assert "login" in end["error"]["message"]
    assert not world.model.requests


def test_a_missing_folder_or_cli_is_named(host):
    with pytest.raises(ToolError, match=r"cwd .*/nowhere does not exist"):
        host.launch("x", cwd="nowhere")
    with pytest.raises(ToolError, match=r"codex: not installed \(looked on PATH and in ~/.local/bin"):
        host.launch("x", provider="codex")


def test_a_crashed_cli_is_reported_and_can_be_continued(world, main_provider, host):
    steps = script({"sh": "ls"}, {"hold": "crash"}, "done")
    agents = [host.launch("PLUM " + steps) for _ in range(2 if main_provider == "codex" else 1)]
    eventually(lambda: len(world.model.held) == len(agents))
    os.kill(pid_of(world, "app-server" if main_provider == "codex" else "--permission-prompt-tool"), signal.SIGKILL)
    for agent in agents:
        assert host.end(agent)["error"]["kind"] == "crashed"
    world.model.release("crash")
    for agent in agents:  # the CLI may or may not have saved the conversation by then
        assert host.follow_up(agent, "QUINCE")["status"] == "finished"
        assert "PLUM" in world.model.requests[-1]["text"]
        assert "QUINCE" in world.model.requests[-1]["text"]


def test_codex_agents_share_one_process_which_is_let_go(world, install):
    install("codex")
    world.limit(LINGER_S=0.5)
    host = world.serve()
    agents = [host.launch(script({"hold": "all"}, f"answer {n}")) for n in range(4)]
    eventually(lambda: len(world.model.held) == 4)
    assert sum("app-server" in line for line in world.processes().values()) == 1
    world.model.release("all")
    assert [host.end(agent)["final_output"] for agent in agents] == [f"answer {n}" for n in range(4)]
    eventually(lambda: list(world.processes()) == [host.process.pid])


def test_a_codex_that_has_dropped_the_lighter_history_still_starts():
    driver = product.CodexDriver(product.ConversationOptions("tag", "/", "/", product.Route("codex", "", "")))
    driver.begin(driver.options.route)
    refused = driver.outputs.pop().message
    driver.receive({"id": refused["id"], "error": {"code": -32600, "message": "unknown variant `legacy`"}})
    [retried] = (event.message for event in driver.outputs)
    assert retried["method"] == "thread/start"
    assert retried["params"] | {"historyMode": "legacy"} == refused["params"]
    assert "historyMode" not in retried["params"]


def test_a_budget_ends_the_run_and_a_follow_up_gets_a_fresh_one(world, both, host):
    end = host.run(script(*[{"sh": "ls"}] * 30, "done"), max_cost_usd=0.001, task_category="coding")
    assert (end["provider"], end["error"]["kind"]) == ("claude", "budget")
    one_request = host.run(script("done"), provider="claude", task_category="coding")["usage"]["cost_usd"]
    again = host.follow_up(end["id"], script({"sh": "ls"}, "done"))
    assert again["status"] == "finished"
    assert again["usage"]["cost_usd"] == pytest.approx(2 * one_request)
    third = host.follow_up(end["id"], script(*[{"sh": "ls"}] * 30, "done"))
    assert third["usage"]["cost_usd"] == pytest.approx(end["usage"]["cost_usd"])
    with pytest.raises(ToolError, match="codex: cannot honour max_cost_usd"):
        host.launch("x", provider="codex", max_cost_usd=1)


@pytest.mark.parametrize("line", [2**16, 500 * 2**20], ids=["many lines", "one line"])
def test_an_agent_that_prints_500_megabytes_leaves_the_server_small(standin, host, line):
    agent = host.launch(script({"flood": 500, "line": line}, "done"))
    while host.status(agent) == "processing":
        assert host.request("ping")["result"] == {}
        time.sleep(0.05)
    end = host.end(agent)
    assert end["final_output"] == "done" if line == 2**16 else "limit of 32 MB" in end["error"]["message"]
    assert host.memory_mb("VmHWM") < 60


@pytest.mark.parametrize("portable", [False, True], ids=["linux", "portable"])
@pytest.mark.parametrize("ending", ["sigkill", "kill_agent"])
def test_a_whole_tree_ends_even_if_it_ignores_sigterm(world, standin, ending, portable):
    world.limit(LINUX=not portable)
    host = world.serve()
    stubborn = {"spawn": ["sh", "-c", "trap '' TERM; setsid sleep 775 & sleep 776"]}
    agent = host.launch(script(stubborn, {"await": "never"}))
    eventually(lambda: world.is_running("sleep 775") and world.is_running("sleep 776"))
    host.kill() if ending == "sigkill" else host.call("kill_agent", agent_id=agent)
    eventually(lambda: world.processes().keys() <= {host.process.pid}, 3)


def test_the_main_job_on_the_portable_path(world, main_provider):
    world.limit(LINUX=False)
    host = world.serve()
    agent = host.launch(script({"sh": "touch a"}, {"sh": "sleep 777"}), allow=["Edit", "Bash(sleep:*)"])
    eventually(lambda: world.is_running("sleep 777"))
    host.kill()
    eventually(lambda: not world.processes(), 3)
    assert world.has("a")
    assert world.serve().follow_up(agent, script("back"))["final_output"] == "back"


def test_a_daemon_that_drops_its_environment_and_parent_still_ends(world, standin, host):
    host.run(script({"force": "env -i setsid sh -c 'echo $$ > pid; exec sleep 778' & sleep 0.3"}, "done"))
    eventually(lambda: not os.path.exists(f"/proc/{world.read('pid').strip()}"), 3)


def test_eight_servers_racing_forty_launches_admit_exactly_the_cap(world, standin):
    hosts = [world.serve() for _ in range(8)]
    calls = [(host, host.begin_call("launch_agent", prompt=BLOCKED)) for _ in range(5) for host in hosts]
    replies = [host.reply(call)["result"] for host, call in calls]
    refusals = [reply["content"][0]["text"] for reply in replies if reply.get("isError")]
    assert len(refusals) == 20
    assert all("all 20 slots are held" in refusal for refusal in refusals)
    assert len(list(world.slots.glob("slot-*.json"))) == len(hosts[0].call("list_agents", history=99)["agents"]) == 20


def test_a_killed_servers_slots_are_free_at_once(world, standin, host):
    fill_cap(world, host)
    other = world.serve()
    assert other.call("list_agents")["slots_held_elsewhere"] == 10
    host.kill()
    assert other.run(script("in"))["status"] == "finished"


def test_25_jobs_in_a_row_never_meet_the_cap(world, main_provider, host):
    world.configure(globalConcurrentSubagents=10)
    assert [host.run(script(str(n)))["final_output"] for n in range(25)] == [str(n) for n in range(25)]


def test_a_dead_or_finished_agent_frees_its_slot(world, standin, host):
    agents = fill_cap(world, host)
    os.kill(pid_of(world, "bin/claude"), signal.SIGKILL)
    assert only_end(host.call("wait"))["error"]["kind"] == "crashed"
    host.launch(BLOCKED)
    live = next(n for n, agent in enumerate(agents) if host.status(agent) == "processing")
    world.write(f"go{live}", "")
    host.end(agents[live])
    assert host.run(script("in"))["status"] == "finished"


def test_queue_waits_for_a_slot_that_another_server_frees(world, standin, host):
    fill_cap(world, host)
    other = world.serve()
    reply, cancelled = (other.call("launch_agent", prompt=script("in"), queue=True) for _ in range(2))
    assert reply["status"] == "queued"
    assert other.call("kill_agent", agent_id=cancelled["agent_id"])["status"] == "stopped"
    world.write("go0", "")
    assert other.end(reply["agent_id"])["final_output"] == "in"


@pytest.mark.parametrize("stripped", [False, True])
def test_an_agent_cannot_launch_through_a_server_of_its_own(world, standin, host, stripped):
    bare = 'env -i PATH="$PATH" HOME="$HOME" SUBAGENT_SLOT_DIR="$SUBAGENT_SLOT_DIR"' if stripped else ""
    host.run(script({"force": f"{bare} {' '.join(world.command)} run again 2> nested"}, "done"))
    assert "started by an agent" in world.read("nested")


def test_an_agent_cannot_message_another_through_the_command_line(world, standin, host):
    host.run(script("done"), name="ended")
    host.launch(BLOCKED, name="live")
    lines = [f"{' '.join(world.command)} send {name} hello 2>> said" for name in ("ended", "live")]
    host.run(script({"force": "; ".join(lines)}, "done"))
    assert world.read("said").count("started by an agent") == 2


def test_a_cli_that_cannot_be_started_does_not_stand_in_the_way_of_another(world, standin):
    world.env["LAB_FAULT"] = (
        "find = product.find_cli\n"
        "product.find_cli = lambda name, folders=(): 1 / 0 if name == 'opencode' else find(name, folders)"
    )
    assert world.cli("run", "--provider", "claude", script("done")).stdout == "done\n"


def test_a_start_up_error_is_reported_with_its_text_and_status(world, standin):
    error = world.serve(env={"STANDIN_DIES": "1"}).run("x")["error"]
    assert error["kind"] == "crashed"
    assert "status 3: cannot start here" in error["message"]


def test_the_hosts_session_variables_do_not_reach_the_agent(world, standin):
    assert world.serve(env={"CLAUDECODE": "1"}).run(script("ok"))["status"] == "finished"


def test_a_cli_is_found_with_a_thin_path(world, standin):
    folder = world.home / ".local/bin"
    world.write(
        folder / "claude", (world.bin / "claude").read_text().replace(f"{sys.executable} -SE", "/usr/bin/env py")
    )
    (folder / "claude").chmod(0o755)
    (folder / "py").symlink_to(os.path.realpath(sys.executable))
    assert world.serve(env={"PATH": "/nonexistent"}).run(script("found"))["final_output"] == "found"


def test_a_check_that_reads_stdin_ends_and_takes_no_mcp_bytes(standin, host):
    running = host.begin_call("launch_agent", prompt=script("done"), checks=["cat"], wait_s=30)
    assert host.request("ping")["result"] == {}
    assert only_end(host.result(running))["checks"] == [{"command": "cat", "result": "passed"}]


def test_a_cli_that_never_exits_after_its_result_is_done_and_ended(world, standin, host):
    assert host.run(script("done", {"at_once": True, "sleep": 999}))["status"] == "finished"
    assert not list(world.slots.glob("slot-*"))
    eventually(lambda: list(world.processes()) == [host.process.pid], 3)


def test_a_silent_agent_is_stalled_and_then_timed_out(world, standin):
    world.limit(STALL_S=0.2)
    host = world.serve()
    agent = host.launch(script({"sleep": 999}), timeout_s=2)
    eventually(lambda: host.status(agent) == "stalled")
    assert host.end(agent)["error"]["kind"] == "timeout"


def test_a_fatal_error_ends_the_run_but_one_retry_does_not(standin, host):
    fatal = {"type": "result", "subtype": "success", "is_error": True, "result": "API Error: 500"}
    assert host.run(script({"emit": fatal}, {"sleep": 999}))["error"]["kind"] == "provider"
    retry = {"type": "system", "subtype": "api_retry", "attempt": 1, "error_status": 429}
    assert host.run(script({"emit": retry}, "recovered"))["status"] == "finished"


def test_chatter_does_not_wake_a_wait_and_a_dropped_reply_can_be_had_again(standin, host):
    agent = host.launch(script(*[{"flood": 0.01, "line": 1000}, {"sleep": 0.1}] * 10, "done"))
    first = host.call("wait")
    assert only_end(first)["final_output"] == "done"
    assert host.call("wait", agent_ids=[agent]) == first
    assert host.call("wait")["last_ended"][0]["id"] == agent


def test_pruning_never_takes_a_live_agent(world, standin, host):
    world.configure(historyDays=0)
    old, live = host.run(script("old"))["id"], host.launch(BLOCKED)
    eventually(lambda: "1 past agent" in world.cli("prune").stdout)
    world.write("go", "")
    assert host.end(live)["final_output"] == "done"
    with pytest.raises(ToolError, match="no agent"):
        host.status(old)


def test_a_message_sent_as_the_turn_ends_is_delivered_exactly_once(world, standin):
    host = world.serve(env={"STANDIN_PROMPTS": str(world.root / "prompts")})
    for n in range(30):
        agent = host.launch(script({"sleep": 0.02}, "first"))
        time.sleep(n * 0.004)
        assert host.follow_up(agent, f"<{n}>" + script("second"))["final_output"].endswith("second")
        assert world.read("../prompts").count(f"<{n}>") == 1


def test_a_message_that_was_never_read_is_reported(world, standin, host):
    agent = host.launch(script({"force": "touch began"}, {"await": "go"}, {"exit": 1}))
    eventually(lambda: world.has("began"))
    host.call("send_message", agent_id=agent, message="too late")
    world.write("go", "")
    assert host.end(agent)["undelivered"] == ["too late"]


def test_a_message_to_a_cli_that_died_during_the_checks_is_reported(world, standin, host):
    steps = script("done", {"at_once": True, "exit": 1})
    agent = host.launch(steps, checks=["touch began; until test -e go; do sleep 0.05; done"])
    eventually(lambda: world.has("began") and not any("bin/claude" in line for line in world.processes().values()))
    time.sleep(0.3)
    host.call("send_message", agent_id=agent, message="MEDLAR")
    world.write("go", "")
    assert host.end(agent)["undelivered"] == ["MEDLAR"]


def test_an_end_that_was_not_collected_survives_a_follow_up(standin, host):
    agent = host.launch(script("first"))
    eventually(lambda: host.status(agent) == "finished")
    host.call("send_message", agent_id=agent, message=script("second"))
    assert [end["final_output"] for end in host.call("wait", all=True)["finished"]] == ["first", "second"]


def test_the_answer_of_an_earlier_run_can_still_be_paged(standin, host):
    agent = host.launch(script("x" * 5000))
    eventually(lambda: host.status(agent) == "finished")
    host.call("send_message", agent_id=agent, message=script("second"))
    first = host.call("wait", all=True)["finished"][0]
    assert host.call("poll_agent", agent_id=agent, run=first["run"], offset=first["next_offset"])["text"] == "x" * 3000


def test_messages_to_a_queued_run_survive_a_restart(world, standin):
    world.configure(maxAgentsPerServer=1)
    world.env["STANDIN_PROMPTS"] = str(world.root / "prompts")
    host = world.serve()
    agent = host.run(script("first"), key="k")["id"]
    host.launch(BLOCKED)
    for message in ("QUINCE", "MEDLAR"):
        host.call("send_message", agent_id=agent, message=message)
    host.kill()
    assert world.serve().run(script("first"), key="k")["status"] == "finished"
    assert world.read("../prompts").count("QUINCE") == world.read("../prompts").count("MEDLAR") == 1


def test_a_launch_that_was_queued_is_not_refused_when_the_cap_fills_later(world, standin, host):
    world.configure(globalConcurrentSubagents=10)
    host.launch(BLOCKED, write_paths=["a"])
    waiting = host.launch(script("in"), write_paths=["a"])
    host.call("launch_agents", tasks=[{"prompt": BLOCKED}] * 10)
    host.launch(BLOCKED, queue=True)
    world.write("go", "")
    assert host.end(waiting)["final_output"] == "in"


def test_numbers_that_are_not_json_do_not_fit_a_schema(standin, host):
    for answer in ('{"a": NaN}', '{"a": 1e999}'):
        assert host.run(script(answer), output_schema={"type": "object"})["error"]["kind"] == "invalid_output"


def test_an_empty_result_keeps_the_text_and_broken_lines_give_a_warning(standin, host):
    end = host.run(script({"print": '{"type":"assi{"type":"x"}'}, {"print": 'stant"}'}, {"say": "text", "result": ""}))
    assert (end["status"], end["final_output"]) == ("finished", "text")
    assert "skipped a line" in end["warnings"][0]


def test_two_servers_never_drive_one_agent(world, standin, host):
    agent = host.run(script("first"))["id"]
    hosts = [world.serve() for _ in range(4)]
    calls = [other.begin_call("send_message", agent_id=agent, message=BLOCKED) for other in hosts]
    assert all(other.result(call)["status"] == "sent" for other, call in zip(hosts, calls))
    assert len(list(world.slots.glob("slot-*"))) == 1
    assert host.call("kill_agent", agent_id=agent)["status"] == "stopped"


def test_keys_and_names(world, standin, host):
    first = host.run(script("once"), key="k", name="n")["id"]
    other = world.serve()
    again = other.call("launch_agent", prompt=script("once"), key="k", name="n")
    assert (again["agent_id"], again["reused"]) == (first, True)
    with pytest.raises(ToolError, match="other arguments"):
        other.launch("different", key="k")
    failed = [host.run(script({"exit": 1}), key="bad")["id"] for _ in range(2)]
    assert failed[0] != failed[1]
    newest = host.launch(BLOCKED, name="n")
    assert other.call("poll_agent", agent_id="n")["id"] == newest
    with pytest.raises(ToolError, match="still processing"):
        other.launch("x", name="n")


def test_a_full_disk_fails_the_launch_and_damages_no_record(world, standin):
    world.config_home.mkdir()
    need(world.execute("mount", "-t", "tmpfs", "-o", "size=256k", "none", world.config_home).returncode == 0, "mount")
    try:
        host = world.serve()
        earlier, running = host.run(script("kept"))["id"], host.launch(BLOCKED)
        world.execute("dd", "if=/dev/zero", f"of={world.config_home}/ballast", "bs=1k", "count=1000")
        with pytest.raises(ToolError, match="No space left"):
            host.launch(script("x"))
        world.write("go", "")
        assert host.end(running)["error"]["kind"] == "storage"
        assert not list(world.slots.glob("slot-*"))
        (world.config_home / "ballast").unlink()
        assert host.run(script("room again"))["status"] == "finished"
        host.close()
        assert world.serve().end(earlier)["final_output"] == "kept"
    finally:
        world.execute("umount", "-l", world.config_home)


@pytest.mark.slow
def test_a_short_soak(world, standin):
    outcome = Soak(world, seed=1).run(200)
    assert outcome["faults"].keys() >= {"servers killed", "agents killed", "torn writes", "cancelled waits", "landed"}
    assert outcome["ends"]["finished"] > 100
