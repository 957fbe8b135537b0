"""Whatever happens to a run, it ends with a true status; and what was stored stays whole."""

import fcntl
import itertools
import json
import os
import shutil
import signal

import fault_sweep
import pytest
from conftest import need
from lab.client import ToolError, eventually, only_end
from lab.copies import isolated, tree_of
from lab.model import script
from lab.world import REPOSITORY

import subagent_mcp as product

BLOCKED = script({"await": "go"}, "done")


def journal_of(world, agent):
    return world.config_home / "state/agents" / agent / "events.jsonl"


@pytest.mark.parametrize("kind", fault_sweep.KINDS)
@pytest.mark.parametrize("job", fault_sweep.JOBS)
@pytest.mark.slow
def test_one_fault_at_each_point_of_a_run(world, standin, job, kind):
    points = itertools.count() if job == "short" else fault_sweep.sample(f"{job} {kind}", 10, among=120)
    assert sum(fault_sweep.Sweep(world, job, kind).run(points).values()) >= 5


def test_a_kill_while_the_gate_asks_git_stops_the_agent(world, standin, host):
    world.commit()
    for _ in range(10):
        agent = host.launch(BLOCKED, checks=["git diff --check"])
        assert host.call("kill_agent", agent_id=agent)["status"] == "stopped"


def test_an_answer_given_on_a_full_disk_is_saved_once_there_is_room(world, standin):
    world.config_home.mkdir()
    need(world.execute("mount", "-t", "tmpfs", "-o", "size=256k", "none", world.config_home).returncode == 0, "mount")
    try:
        host = world.serve()
        agent = host.launch(script({"await": "go"}, "x" * 9000))
        eventually(lambda: " prompt: " in host.whole(agent, "log"))
        world.execute("dd", "if=/dev/zero", f"of={world.config_home}/ballast", "bs=1k", "count=1000")
        world.write("go", "")
        assert host.end(agent)["error"]["kind"] == "storage"
        assert host.whole(agent, "output") == "x" * 9000
        (world.config_home / "ballast").unlink()
        other = world.serve()
        assert other.end(agent)["status"] == "errored"
        assert other.whole(agent, "output") == "x" * 9000
        assert other.follow_up(agent, script("again"))["status"] == "finished"
    finally:
        world.execute("umount", "-l", world.config_home)


def test_a_pattern_that_takes_for_ever_ends_the_run_and_blocks_nothing(standin, host):
    schema = {"type": "string", "pattern": r"^(\w+\s?)*$"}
    call = host.begin_call(
        "launch_agent", prompt=script(json.dumps("word " * 40 + ",")), output_schema=schema, wait_s=60
    )
    eventually(lambda: host.call("list_agents")["agents"])
    eventually(lambda: " said: " in host.whole(host.call("list_agents")["agents"][0]["id"], "log"))
    assert host.request("ping")["result"] == {}
    assert not host.has_reply(call)
    assert only_end(host.result(call))["error"]["kind"] == "invalid_output"


def test_a_message_over_the_limit_ends_only_the_codex_agent_that_it_is_for(world, install, host):
    install("codex")
    world.write("big.txt", "a line of text\n" * 2_400_000)
    others = [host.launch(script({"hold": "all"}, "done")) for _ in range(3)]
    eventually(lambda: len(world.model.held) == 3)
    delete = {"tool": "apply_patch", "input": "*** Begin Patch\n*** Delete File: big.txt\n*** End Patch"}
    assert host.run(script(delete, "done"), allow=["Edit"])["error"]["kind"] == "too_large"
    world.model.release("all")
    assert [host.end(agent)["status"] for agent in others] == ["finished"] * 3


def test_the_machines_folder_is_remade(world, standin, host):
    agent = host.launch(BLOCKED, write_paths=["a"], name="first")
    shutil.rmtree(world.slots.parent)
    eventually(lambda: agent in world.cli("ps").stdout)
    assert "held by first" in world.serve().run(script({"write": "a", "text": ""}, "ok"), allow=["Edit"])["denied"][0]
    assert world.cli("kill", agent).stdout == f"{agent}: stopped\n"
    assert not list(world.slots.glob("slot-*"))


def test_a_stopped_server_is_shown_as_not_answering_and_its_lock_blocks_no_ping(world, standin, host):
    agent, other = host.launch(BLOCKED), world.serve()
    host.process.send_signal(signal.SIGSTOP)
    try:
        with (world.slots / "lock").open() as lock:  # as if it had been stopped while it held this
            fcntl.flock(lock, fcntl.LOCK_EX)
            launch = other.begin_call("launch_agent", prompt=script("in"), wait_s=30)
            rows = json.loads(world.cli("ps", "--json").stdout)
            assert [(row["id"], row["status"]) for row in rows] == [(agent, "not answering")]
            assert other.call("list_agents")["slots_held_elsewhere"] == 1
            assert not other.has_reply(launch)
        assert only_end(other.result(launch))["status"] == "finished"
    finally:
        host.process.send_signal(signal.SIGCONT)


def test_the_servers_folder_may_be_deleted_and_made_again(world, standin, host):
    shutil.rmtree(world.project)
    assert host.call("list_agents") == {"agents": []}
    world.project.mkdir()
    assert host.run(script({"write": "a", "text": ""}, "done"), allow=["Edit"])["files_changed"] == ["a"]


def test_an_unknown_field_in_another_servers_files_is_ignored(world, standin, host):
    agent = host.launch(BLOCKED, write_paths=["a"])
    for path in (*world.slots.glob("slot-*"), *world.slots.glob("owner-*")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"novelty": 1}))
    with journal_of(world, agent).open("a") as journal:
        journal.write(
            '\n{"version":2,"event":"Novelty","at":1}\n{"version":2,"event":"Denied","at":1,"what":"x","y":1}'
        )
    other = world.serve()
    assert other.call("launch_agent", prompt="x", write_paths=["a"])["status"] == "queued"
    assert other.status(agent) in ("processing", "stalled")


def test_a_refused_batch_with_deadlock_has_no_effect(standin, host):
    with pytest.raises(ToolError, match="task 2"):
        host.call("launch_agents", tasks=[{"prompt": "x", "deadlock": True}, {"prompt": " "}])
    assert host.run(script("done"), task_category="mechanical")["model"] == "standin-haiku"


@pytest.mark.parametrize(("sandbox", "keepers"), [("off", 2), ("on", 3)])
def test_a_checks_children_end_even_if_the_keepers_die_with_the_server(world, standin, host, sandbox, keepers):
    host.launch(script("done"), checks=["trap '' TERM HUP; sleep 787 & sleep 788"], sandbox=sandbox)
    eventually(lambda: world.is_running("sleep 787") and world.is_running("sleep 788"))
    ours = [pid for pid, line in world.processes().items() if line == " ".join(world.command)]
    assert len(ours) == 1 + keepers
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in ours:
            os.kill(pid, number)
    eventually(lambda: not world.processes(), 3)


POINT = {"type": "object", "properties": {"kind": {"const": "point"}}, "required": ["kind"]}
NUMBER, TEXT = {"type": "number"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"prefixItems": [TEXT, NUMBER], "minItems": 2, "maxItems": 2}, ["a", 1], [1, "a"]),
        ({"prefixItems": [TEXT], "items": NUMBER}, ["a", 1, 2], ["a", 1, "b"]),
        ({"items": [TEXT, NUMBER], "additionalItems": False}, ["a", 1], ["a", 1, 2]),
        (
            {"$defs": {"P": POINT}, "oneOf": [{"$ref": "#/$defs/P"}], "discriminator": {"propertyName": "kind"}},
            {"kind": "point"},
            {"kind": "line"},
        ),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NUMBER}, {"a": 1}, {"c": 1}),
        ({"patternProperties": {"^x": NUMBER}, "additionalProperties": False}, {"x1": 1}, {"x1": "1"}),
        ({"minProperties": 1, "maxProperties": 1}, {"a": 1}, {}),
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"type": "string", "readOnly": True, "deprecated": True, "contentEncoding": "base64"}, "a", 1),
        ({"properties": {"a": {"anyOf": [TEXT]}, "b": {"$ref": "#/properties/a/anyOf/0"}}}, {"b": "b"}, {"b": 1}),
        ({"$defs": {"a/b c": TEXT}, "$ref": "#/$defs/a~1b%20c"}, "a", 1),
        ({"const": {"a": False}}, {"a": False}, {"a": 0}),
        ({"enum": [[1]]}, [1.0], [True]),
        ({"uniqueItems": True}, [0, False], [1, 1.0]),
    ],
)
def test_schemas_as_pydantic_and_zod_write_them_are_enforced(schema, good, bad):
    product.vet_schema(schema)
    assert product.first_problem(good, schema) is None
    assert product.first_problem(bad, schema)


RECORD_FLUSHES = """
def fsync(descriptor, original=os.fsync):
    original(descriptor)
    with open(os.environ["HOME"] + "/../flushed", "a") as log:
        print(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")), file=log)
def throw_away(path, original=product.throw_away):
    if path == product.copy_home(path) and os.path.exists(path):
        with open(os.environ["HOME"] + "/../flushed", "a") as log:
            print("deleted", file=log)
    original(path)
os.fsync, product.throw_away = fsync, throw_away
"""


def test_results_are_flushed_before_the_end_is_reported_and_before_a_copy_is_deleted(world, standin):
    world.commit()
    host = world.serve(env={"LAB_FAULT": RECORD_FLUSHES})
    agent = isolated(host, "touch a")["id"]
    assert world.read("../flushed").split() == ["answer-1.txt", "diff.patch", "events.jsonl", agent, "agents"]
    world.write("../flushed", "")
    host.call("merge_agent", agent_id=agent, discard=True)
    assert world.read("../flushed").split() == ["diff.patch", "events.jsonl", agent, "agents", "deleted"]


SLOW_DISK = "import time; os.fsync = lambda descriptor: time.sleep(0.1)"


@pytest.mark.parametrize("late", [{"sh": "make"}, {"say": "late"}])
def test_what_a_cli_does_while_its_run_ends_changes_nothing(world, standin, late):
    host = world.serve(env={"LAB_FAULT": SLOW_DISK})
    end = host.run(script("[1]", {"at_once": True, "sleep": 0.15}, late), output_schema={"type": "array"})
    assert end["structured_output"] == [1]
    host.close()
    assert world.serve().end(end["id"]) == end


def test_a_queued_rival_does_not_start_while_the_winner_is_being_flushed(world, standin):
    world.commit()
    world.configure(maxAgentsPerServer=1)
    host, tasks = world.serve(env={"LAB_FAULT": SLOW_DISK}), [{"prompt": script({"force": "touch a"}, "done")}] * 3
    ends = host.call("launch_agents", tasks=tasks, pick="first_valid", wait_s=60)["finished"]
    assert [end["status"] for end in ends] == ["finished", "stopped", "stopped"]


def test_a_kill_reaches_an_agent_whose_batch_is_still_being_written(world, standin, host):
    world.configure(maxAgentsPerServer=1)
    host.begin_call("launch_agents", tasks=[{"prompt": BLOCKED, "name": f"t{n}"} for n in range(600)])
    eventually(lambda: list(world.config_home.glob("state/projects/*/names/*.json")))
    assert host.call("kill_agent", agent_id="t0")["status"] == "stopped"


def test_a_long_journal_is_not_read_again_and_again(world, standin, host):
    agent = host.launch(script({"flood": 10, "line": 2**16}, {"force": "touch up"}, {"await": "go"}, "done"))
    eventually(lambda: world.has("up"))
    other = world.serve()
    assert other.call("wait", agent_ids=[agent], timeout_s=1)["timed_out"]
    assert other.call("poll_agent", agent_id=agent, part="log", offset=9 * 2**20)["text"].startswith("xxx")
    assert int(world.read(f"/proc/{other.process.pid}/io").split()[1]) < 30 * 2**20
    world.write("go", "")
    assert other.end(agent)["final_output"] == "done"


def test_launches_side_by_side_share_what_deadlock_gives_and_a_key_covers_base(world, standin, host):
    world.commit()
    host.run(script("done"), deadlock=True)
    terms = {"prompt": script("done"), "isolation": "worktree", "base": "main", "task_category": "mechanical"}
    calls = [host.begin_call("launch_agent", key=f"k{n}", **terms) for n in range(5)]
    assert [host.result(call)["model"] for call in calls].count("standin-haiku") == 3
    world.commit({"later": ""})
    assert host.call("launch_agent", key="k0", **terms)["reused"]
    with pytest.raises(ToolError, match="other arguments"):
        host.call("launch_agent", key="k0", **terms | {"base": "HEAD~1"})


def test_a_merge_that_waits_for_approval_holds_up_no_other(world, install, host):
    install("claude")
    world.commit()
    child = {"prompt": script({"sh": "touch a"}, "done"), "isolation": "worktree", "name": "child", "wait_s": 60}
    steps = [{"call": "launch_agent", "input": child}, {"call": "merge_agent", "input": {"agent_id": "child"}}]
    assert host.parked(host.launch(script(*steps, "done"), can_delegate=True))["summary"] == "Edit a"
    other = host.run(script({"sh": "touch b"}, "done"), isolation="worktree")["id"]
    assert host.call("merge_agent", agent_id=other) == {"merged": ["b"]}


def test_a_journal_that_is_cut_anywhere_loses_only_its_last_event(world, standin, host):
    agent = host.run(script("first"), checks=["true"])["id"]
    first = host.call("poll_agent", agent_id=agent)
    host.follow_up(agent, script("second"))
    host.close()
    journal, reader = journal_of(world, agent), world.serve()
    whole = journal.read_bytes()
    first_end = whole.index(b"\n", whole.index(b'"Ended"'))
    for size in range(first_end, len(whole), 23):
        journal.write_bytes(whole[:size])
        end = reader.call("poll_agent", agent_id=agent)
        assert end == first or end["status"] == (
            "finished" if b'"finished"}' in whole[first_end:size] else "interrupted"
        )
        assert reader.call("poll_agent", agent_id=agent, part="output", run=1)["text"] == "first"
    assert reader.follow_up(agent, script("third"))["final_output"] == "third"


def test_files_that_a_power_cut_left_empty_in_a_copy_spoil_no_work(world, standin, host):
    world.commit({"kept.txt": "kept\n"})
    agent = isolated(host, "echo work > a")["id"]
    copy, store = tree_of(host, agent), journal_of(world, agent).parent / "store"
    for path in (copy / "a", copy / "kept.txt", copy / ".git/index", store / "index"):
        path.write_text("")
    assert host.whole(agent, "diff").endswith("+work\n")
    assert host.call("merge_agent", agent_id=agent) == {"merged": ["a"]}
    assert (world.read("a"), world.read("kept.txt")) == ("work\n", "kept\n")


def test_a_later_run_erases_nothing_of_an_earlier_one(world, standin, host, inside):
    agent = host.run(script("first"), checks=["false"], repairs=0)["id"]
    host.follow_up(agent, script("second"))
    first, second = product.load_record(agent).runs
    assert (first.usage.input_tokens, first.checks[0].result, first.end.kind) == (100, "failed", "checks_failed")
    assert second.started > first.ended


def install_sample(world, number):
    sample = REPOSITORY / f"tests/data/format-{number}"
    project = product.digest(str(world.project))[:16]
    for path in (path for path in sample.rglob("*") if path.is_file()):
        name = str(path.relative_to(sample)).replace("PROJECT", project)
        world.write(world.config_home / "state" / name, path.read_bytes().replace(b"/PROJECT", bytes(world.project)))


@pytest.mark.parametrize("number", [1, 2])
def test_state_in_each_released_format_opens_whole(world, standin, host, number):
    install_sample(world, number)
    end, log = host.call("poll_agent", agent_id="sample"), host.whole("sample", "log")
    assert (end["status"], end["final_output"], end["files_changed"]) == ("finished", "the stored answer", ["a"])
    assert end["checks"] == [{"command": "true", "result": "passed"}]
    assert end["usage"] == {"input_tokens": 100, "output_tokens": 10}
    assert "outside this agent's write_paths" in end["denied"][0]
    assert "Write a" in log
    assert [agent["name"] for agent in host.call("list_agents", history=9)["agents"]] == ["sample"]
    assert host.call("notes", action="read", name="handoff")["text"] == "the stored note"
    assert "100%" in world.cli("stats").stdout
    assert host.follow_up("sample", script("carried on"))["final_output"] == "carried on"
    assert host.whole("sample", "log").startswith(log)
    assert not list(world.config_home.glob("state/agents/*/record.json"))


def test_an_empty_file_of_the_first_format_hides_no_work(world, standin, host):
    install_sample(world, 1)
    next(world.config_home.glob("state/agents/*/task.json")).write_text("")
    assert host.follow_up("sample", script("carried on"))["final_output"] == "carried on"
    copy = world.write(world.config_home / "worktrees/0000abcd/project/a", "work").parents[1]
    world.write(world.config_home / "state/agents/0000abcd/record.json", "")
    world.cli("prune")
    assert str(copy) in world.cli("ps").stdout


def test_every_kind_of_end_that_version_0_2_stored_reads_as_it_did(world, old_release, standin):
    old = world.serve(command=old_release.command, env={"STANDIN_PROMPTS": str(world.root / "prompts")})
    ids = [
        old.run(script("no"), checks=["echo why; exit 3"], repairs=0)["id"],
        old.run(script('{"a": 1}'), output_schema={"type": "object"}, key="k")["id"],
        old.run(script({"print": "noise"}, {"exit": 1}))["id"],
    ]
    old.follow_up(ids[0], script("again"))
    graph = [{"name": "a", "prompt": script({"exit": 1})}, {"prompt": "x", "depends_on": ["a"]}]
    ids += [end["id"] for end in old.call("launch_agents", tasks=graph, wait_s=60)["finished"]]
    ids += [old.launch(script({"sh": "make"})) for _ in range(2)]
    for agent in ids[-2:]:
        old.parked(agent)
        old.call("send_message", agent_id=agent, message="unread")
    old.call("kill_agent", agent_id=ids[-2])
    old.kill()
    old, new = world.serve(command=old_release.command), world.serve()
    for agent in ids:
        before, after = (host.call("poll_agent", agent_id=agent) for host in (old, new))
        assert after.pop("elapsed_ms") == pytest.approx(before.pop("elapsed_ms"), abs=2)
        assert after == before
        assert new.whole(agent, "log") == old.whole(agent, "log")
    assert new.run(script('{"a": 1}'), output_schema={"type": "object"}, key="k")["id"] == ids[1]
    assert new.follow_up(ids[-1], script("back"))["status"] == "finished"
    assert journal_of(world, ids[-1]).read_text().count('"text":"unread"') == 1


def test_a_record_from_a_later_release_is_named_and_left_alone(world, host):
    world.write(journal_of(world, "0000abcd"), '\n{"version":99}')
    with pytest.raises(ToolError, match="written by a newer subagent-mcp"):
        host.status("0000abcd")
