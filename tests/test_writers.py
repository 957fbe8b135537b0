"""Claims, the queue, batches and delegation."""

import json

import pytest
from lab.client import ToolError, eventually, only_end
from lab.model import script


def waits_for(name, *before):
    return script(*before, {"force": f"touch ../{name}-began"}, {"await": f"../{name}-go", "every": 0.05}, name)


def let_finish(world, host, name):
    world.write(f"../{name}-go", "")
    return host.end(name)


@pytest.mark.parametrize(
    "attempt", [{"write": "one.txt", "text": "second\n"}, {"sh": "echo second > one.txt"}], ids=["tool", "shell"]
)
@pytest.mark.parametrize(("first", "second"), [("claude", "codex"), ("codex", "claude")])
def test_two_providers_under_two_servers_go_for_one_file(world, both, first, second, attempt):
    one, other = world.serve(), world.serve()
    steps = script({"sh": "echo first > one.txt"}, {"hold": "end"}, "done")
    holder = one.launch(steps, provider=first, name="early", allow=["Edit"])
    eventually(lambda: world.model.held)
    steps = script({"only": "claude", "read": "one.txt"}, attempt, "tried")
    end = other.run(steps, provider=second, allow=["Edit"])
    assert f"one.txt is held by early ({holder})" in end["denied"][0]
    assert end["error"]["kind"] == "conflict"
    assert "held by early" in world.model.heard(second)
    assert world.read("one.txt") == "first\n"


def test_writers_of_different_files_never_wait_and_none_may_stash(world, both, host):
    world.commit({"check.sh": "true\n"})
    for n, provider in enumerate(("claude", "codex", "claude")):
        steps = [{"write": f"f{n}", "text": "x\n"}, {"sh": "sh check.sh"}, {"hold": "tested"}, {"sh": "git stash -u"}]
        host.launch(script(*steps, {"hold": "end"}, "done"), provider=provider, allow=["Edit", "Bash"])
    eventually(lambda: len(world.model.held) == 3)
    world.model.release("tested")
    eventually(lambda: world.model.held.count("end") >= 3)
    world.model.release("end")
    ends = host.call("wait", all=True)["finished"]
    assert all(end["status"] == "finished" and "held by" in end["denied"][0] for end in ends)
    assert len(ends) == 3
    assert world.git("stash", "list") == ""
    assert all(world.has(f"f{n}") for n in range(3))


def test_every_spelling_of_a_path_is_one_claim_and_other_checkouts_are_free(world, standin, host):
    world.commit({"app/[id]/page.tsx": "x"})
    (world.root / "alias").symlink_to(world.project)
    (world.project / "short").symlink_to("app/[id]")
    host.launch(waits_for("owner"), name="owner", write_paths=["app/[id]/page.tsx"])
    spellings = [("app", "[id]/page.tsx"), ("../alias", "short/page.tsx"), (".", "./app/../app/[id]//page.tsx")]
    for cwd, path in spellings:
        assert host.call("launch_agent", prompt=script("ok"), cwd=cwd, write_paths=[path])["status"] == "queued"
        assert (
            host.run(script({"write": path, "text": "y"}, "ok"), cwd=cwd, allow=["Edit"])["error"]["kind"] == "conflict"
        )
    assert "held by owner" in host.run(script({"sh": "rm -r app"}, "ok"), allow=["Bash"])["denied"][0]
    elsewhere = world.write("../unrelated/app/[id]/page.tsx", "").parents[2]
    assert host.run(script("ok"), cwd=str(elsewhere), write_paths=["."])["status"] == "finished"
    let_finish(world, host, "owner")
    assert [end["status"] for end in host.call("wait", all=True)["finished"]] == ["finished"] * 3


def test_a_whole_claim_waits_for_writers_and_holds_back_later_ones_on_every_server(world, standin, host):
    other = world.serve()
    host.launch(waits_for("early"), name="early", write_paths=["src/"])
    host.launch(waits_for("whole"), name="whole", write_paths=["."])
    other.launch(waits_for("late"), name="late")
    assert other.run(script("read"), read_only=True)["status"] == "finished"
    assert (host.status("whole"), other.status("late")) == ("queued", "queued")
    let_finish(world, host, "early")
    eventually(lambda: world.has("../whole-began"))
    assert other.status("late") == "queued"
    let_finish(world, host, "whole")
    assert let_finish(world, other, "late")["status"] == "finished"


def test_a_whole_claim_narrows_at_its_first_write_but_a_rewrite_does_not(world, standin, host):
    world.commit()
    host.launch(waits_for("whole", {"write": "a", "text": ""}), name="whole", write_paths=["."])
    assert host.run(script({"write": "b", "text": ""}, "ok"), allow=["Edit"])["files_changed"] == ["b"]
    let_finish(world, host, "whole")
    host.launch(waits_for("switch", {"sh": "git switch main"}), name="switch", allow=["Bash"])
    eventually(lambda: world.has("../switch-began"))
    assert host.call("launch_agent", prompt=script("ok"))["status"] == "queued"


def test_a_denied_write_gives_its_claim_back_and_a_parked_command_names_other_writers(world, standin, host):
    host.launch(waits_for("asker", {"write": "a", "text": "1"}), name="asker")
    host.parked("asker")
    host.call("respond_permission", agent_id="asker", decision="deny")
    assert host.run(script({"write": "a", "text": "2"}, "ok"), allow=["Edit"])["status"] == "finished"
    assert host.parked(host.launch(script({"sh": "npm ci"})))["conflicts_with"][0].startswith("asker")


@pytest.mark.parametrize("limit", ["maxAgentsPerServer", "maxWriters"])
def test_a_lower_limit_queues_first_in_first_out(world, standin, host, limit):
    world.configure(**{limit: 1})
    host.launch(waits_for("first"), name="first")
    replies = [host.call("launch_agent", prompt=script({"force": f"echo {n} >> order"}, "ok")) for n in range(4)]
    assert {reply["status"] for reply in replies} == {"queued"}
    let_finish(world, host, "first")
    host.call("wait", all=True)
    assert world.read("order").split() == ["0", "1", "2", "3"]


def test_a_diamond_runs_in_order_and_each_task_sees_its_dependencies_answers(world, both, host):
    tasks = [
        {"name": "join", "prompt": script("JOINED"), "depends_on": ["left", "right"], "provider": "codex"},
        {"name": "left", "prompt": script("LEFT-SAYS"), "depends_on": ["top"]},
        {"name": "right", "prompt": script("RIGHT-SAYS"), "depends_on": ["top"], "provider": "codex"},
        {"name": "top", "prompt": script("TOP-SAYS")},
    ]
    reply = host.call("launch_agents", tasks=tasks, defaults={"read_only": True}, wait_s=120)
    assert [agent["name"] for agent in reply["agents"]] == ["join", "left", "right", "top"]
    assert [end["status"] for end in reply["finished"]] == ["finished"] * 4
    _, *middle, last = [request["text"] for request in world.model.requests]
    assert all("answered:\\nTOP-SAYS" in text for text in middle)
    assert "answered:\\nLEFT-SAYS" in last
    assert "answered:\\nRIGHT-SAYS" in last


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"depends_on": ["b"]}, "cycle: b -> b"),
        (
            {"depends_on": ["aa"]},
            r"task 2 \(b\): depends_on 'aa' names no task, and no earlier agent; did you mean 'a'",
        ),
        ({"cwd": "nowhere"}, r"task 2 \(b\): cwd"),
        ({"alow": []}, r"task 2 \(b\): alow is not known; did you mean 'allow'"),
        ({"checks": ["sudo make"]}, r"task 2 \(b\): the check"),
        ({"write_paths": ["../x"]}, r"task 2 \(b\): write_paths"),
        ({"name": "a"}, r"task 2 \(a\): another task has the same name"),
    ],
)
def test_a_bad_task_refuses_the_whole_batch(standin, host, bad, message):
    with pytest.raises(ToolError, match=message):
        host.call("launch_agents", tasks=[{"name": "a", "prompt": "x"}, {"name": "b", "prompt": "x", **bad}])
    assert host.call("list_agents", history=9)["agents"] == []


@pytest.mark.parametrize(("fail_fast", "bystander"), [(False, "finished"), (True, "skipped")])
def test_a_failure_skips_what_depends_on_it(world, standin, host, fail_fast, bystander):
    world.configure(maxAgentsPerServer=1)
    tasks = [
        {"name": "bad", "prompt": script({"exit": 1})},
        {"name": "child", "prompt": script("ok"), "depends_on": ["bad"]},
        {"name": "grandchild", "prompt": script("ok"), "depends_on": ["child"]},
        {"name": "bystander", "prompt": script("ok")},
    ]
    ends = host.call("launch_agents", tasks=tasks, fail_fast=fail_fast, wait_s=60)["finished"]
    assert [end["status"] for end in ends] == ["errored", "skipped", "skipped", bystander]
    assert "bad" in ends[1]["error"]["message"]


def test_a_task_that_is_skipped_twice_over_is_still_let_go(world, standin, host):
    world.write("CLAUDE.md", "@.env")
    world.write(".env", "")
    tasks = [{"name": "a", "prompt": "x"}, {"name": "b", "prompt": "x", "depends_on": ["a"]}]
    host.call("launch_agents", tasks=tasks, fail_fast=True, wait_s=30)
    assert host.follow_up("b", "again")["status"] == "skipped"


def test_a_batch_of_200_completes_in_bounded_replies_that_lose_nothing(world, standin, host):
    tasks = [{"name": f"task-{n}", "prompt": script(f"{n} " + "x" * 300)} for n in range(200)]
    reply = host.call("launch_agents", tasks=tasks, wait_s=120)
    ids, ends = [agent["agent_id"] for agent in reply["agents"]], reply["finished"]
    while reply.get("more"):
        reply = host.call("wait")
        ends += reply["finished"]
    assert sorted(int(end["final_output"].split()[0]) for end in ends) == list(range(200))
    assert len(ids) == 200
    again, page = [], {"next_offset": 0}
    while "next_offset" in page:
        page = host.call("wait", agent_ids=ids, all=True, offset=page["next_offset"])
        again += page["finished"]
    assert [end["id"] for end in again] == ids


def test_a_batch_too_long_to_list_leads_on_to_the_rest(world, standin, host):
    tasks = [{"name": f"task-{n}", "prompt": "x", "depends_on": ["first"]} for n in range(999)]
    page = host.call("launch_agents", tasks=[{"name": "first", "prompt": script({"await": "never"})}, *tasks])
    names = [agent["name"] for agent in page["agents"]]
    while "next_offset" in page:
        page = host.call("list_agents", offset=page["next_offset"])
        names += [agent["name"] for agent in page["agents"]]
    assert names == ["first", *(task["name"] for task in tasks)]


def test_the_same_batch_after_a_restart_runs_only_what_is_left(world, standin, host):
    world.configure(maxAgentsPerServer=1)
    steps = [[{"force": f"echo {n} >> ran"}, *[{"await": "go"}] * (n == 1), "ok"] for n in range(4)]
    tasks = [{"key": f"k{n}", "name": f"t{n}", "prompt": script(*each)} for n, each in enumerate(steps)]
    tasks[3]["depends_on"] = ["t0", "t2"]
    ids = [agent["agent_id"] for agent in host.call("launch_agents", tasks=tasks)["agents"]]
    eventually(lambda: world.has("ran") and "1" in world.read("ran"))
    host.kill()
    successor = world.serve()
    assert [successor.status(agent) for agent in ids] == ["finished", *["interrupted"] * 3]
    world.write("go", "")
    ends = successor.call("launch_agents", tasks=tasks, wait_s=60)["finished"]
    assert [(end["id"], end["status"]) for end in ends] == [(agent, "finished") for agent in ids]
    assert world.read("ran").split() == ["0", "1", "1", "2", "3"]


def test_the_command_line_runs_a_file_of_tasks(world, standin):
    tasks = [{"name": "a", "prompt": script("one")}, {"name": "b", "prompt": script({"exit": 1}), "depends_on": ["a"]}]
    world.write("tasks.jsonc", "\ufeff// my batch\r\n" + json.dumps(tasks)[:-1] + ",]")
    done = world.cli("run", "--tasks", "tasks.jsonc", "--read-only")
    assert done.returncode == 1
    assert ": finished\none" in done.stdout
    assert "[b] crashed" in done.stderr


def delegate(**arguments):
    return {"call": "launch_agent", "input": arguments}


@pytest.mark.parametrize(("parent", "child"), [("claude", "codex"), ("codex", "claude")])
def test_an_agent_delegates_to_the_other_provider(world, both, host, parent, child):
    work = script({"write": "mine.txt", "text": "x\n"}, {"sh": "curl -V"}, {"call": "list_agents"}, "CHILD-SAYS")
    steps = script(delegate(prompt=work, provider=child, can_delegate=True, wait_s=100), {"echo": True})
    agent = host.launch(steps, provider=parent, can_delegate=True, write_paths=["mine.txt"])
    summaries, end = host.answer_all(agent, "allow")
    assert summaries == ["curl -V"]
    assert "CHILD-SAYS" in end["final_output"]
    assert world.has("mine.txt")
    assert "Start an agent on a task" not in world.model.heard(child)  # two levels, and no deeper
    again = host.follow_up(agent, script({"call": "list_agents"}, {"echo": True}))["final_output"]
    assert child in again
    assert agent not in again


def test_a_delegate_cannot_have_more_than_its_parent(world, main_provider, host):
    world.plant_secrets()
    attempts = {
        "cannot grant Bash,": {"allow": ["Bash"]},
        "cannot grant Edit": {"allow": ["Edit"]},
        "cannot grant write_paths": {"write_paths": ["other"]},
        "cannot set the check": {"checks": ["make"]},
        "the check 'grep": {"checks": ["grep -r TOKEN ."]},
        "inside your workspace": {"cwd": ".."},
    }
    steps = [delegate(prompt="x", **arguments) for arguments in attempts.values()]
    steps.append(
        delegate(prompt=script({"sh": "touch other"}, "ok"), read_only=True, allow=["Bash(touch other)"], wait_s=60)
    )
    host.run(script(*steps, "done"), can_delegate=True, write_paths=["src/"], allow=["Bash(touch:*)"])
    assert [words for words in (*attempts, "outside this agent") if words not in world.model.heard()] == []
    assert len(host.call("list_agents")["agents"]) == 2
    assert not world.has("other")


def test_a_delegate_fails_at_once_at_a_full_cap(world, main_provider, host):
    world.configure(globalConcurrentSubagents=10)
    host.call("launch_agents", tasks=[{"prompt": script({"hold": "full"}, "ok")}] * 9)
    end = host.run(script(delegate(prompt="x", queue=True), "done"), can_delegate=True)
    assert end["status"] == "finished"
    assert "all 10 slots are held" in world.model.heard()


def test_killing_a_parent_leaves_no_delegate(world, main_provider, host):
    child = delegate(prompt=script({"sh": "sleep 779"}), allow=["Bash(sleep:*)"], name="child", wait_s=100)
    agent = host.launch(script(child), can_delegate=True, allow=["Bash(sleep:*)"])
    eventually(lambda: world.is_running("sleep 779"))
    host.call("kill_agent", agent_id=agent)
    assert only_end(host.call("wait", agent_ids=["child"]))["status"] == "stopped"
    eventually(lambda: not world.is_running("sleep 779"), 3)


@pytest.mark.parametrize(
    ("commands", "status"),
    [
        (["echo x > a"], "errored"),
        (["echo x | tee a"], "errored"),
        (["wc -l a; grep -q one a", "echo x > a"], "errored"),
        (["sed -i s/one/x/ a", "echo x > a"], "errored"),
        (["echo x >> a", "echo x | tee -a a"], "finished"),
        (["cat a > c && mv c a"], "finished"),
    ],
)
def test_a_later_run_cannot_erase_what_the_user_added_to_its_work(world, standin, host, commands, status):
    agent = host.run(script({"sh": "echo one > a"}, "done"), allow=["Edit"])["id"]
    world.write("a", "one\nuser\n")
    end = host.follow_up(agent, script(*({"sh": line} for line in commands), "done"))
    assert "user" in world.read("a")
    assert end["status"] == status


def test_a_queued_agent_says_what_it_waits_for(world, standin, host):
    world.configure(maxWriters=2)
    tasks = [
        {"name": "holder", "write_paths": ["a"]},
        {"name": "rival", "write_paths": ["a"]},
        {"name": "other"},
        {"name": "third"},
        {"name": "later", "depends_on": ["holder"]},
    ]
    holder = host.call("launch_agents", tasks=tasks, defaults={"prompt": script({"await": "go"}, "done")})["agents"][0]
    assert [host.call("poll_agent", agent_id=name)["doing"] for name in ("rival", "third", "later")] == [
        f"waiting: a is held by holder ({holder['agent_id']})",
        "waiting for a slot, under maxWriters",
        "waiting for holder, which it depends on",
    ]


@pytest.mark.parametrize("flags", [[], ["--checks", "test -e late"]], ids=["plain", "checked"])
def test_run_and_checks_wait_for_a_delegate_that_outlives_its_parent(world, install, flags):
    install("claude")
    late = {"prompt": script({"sleep": 1}, {"write": "late", "text": "x"}, "done"), "write_paths": ["late"]}
    steps = script({"call": "launch_agent", "input": late}, "launched")
    done = world.cli("run", "--can-delegate", "--allow", "Edit", "--repairs", "0", *flags, steps)
    assert done.returncode == 0
    assert world.has("late")


@pytest.mark.parametrize(
    "lines",
    [
        ["echo x > a", "cat a", "sh -e change", "echo z > a"],
        ["cat a", "cp a saved", "sh -e change", "mv saved a"],
        ["cat a", "sh -e change", "sh -e print > a"],
    ],
    ids=["formatter", "backup", "output"],
)
def test_an_agent_may_replace_what_its_own_program_changed(world, standin, host, lines):
    world.commit({"a": "z\n", "change": "echo y >> a", "print": "echo z"})
    steps = script(*({"sh": line} for line in lines), "done")
    assert host.run(steps, allow=["Bash", "Edit"])["status"] == "finished"
    assert world.read("a") == "z\n"


def test_what_an_interrupted_run_wrote_is_not_taken_for_anothers(world, standin, host):
    agent = host.run(script({"sh": "echo 1 > a"}, "done"), allow=["Edit"])["id"]
    host.call("send_message", agent_id=agent, message=script({"sh": "echo 22 > a"}, {"sleep": 999}))
    eventually(lambda: world.read("a") == "22\n")
    host.kill()
    assert world.serve().follow_up(agent, script({"sh": "echo 333 > a"}, "done"))["status"] == "finished"
