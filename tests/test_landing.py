"""Merges that are checked, and the queue that lands work on a branch."""

import json
import os

import pytest
from lab.client import ToolError, eventually
from lab.copies import contents, git_files, isolated
from lab.model import script
from lab.projects import python_project, sources
from landing_fuzz import simulate

NO_BAD = "! grep -r BAD --include='*.txt' ."


def task(name, command, *, later=None, **arguments):
    steps = [{"later": [{"force": later}, {"say": "Mended"}]}] if later else []
    return {"name": name, "prompt": script(*steps, {"force": command}, f"Add {name}\n\nBecause."), **arguments}


def land(host, *tasks, **defaults):
    return host.call("launch_agents", tasks=list(tasks), defaults=defaults, branch="work", wait_s=160)


def finished_batch(host, *tasks, **defaults):
    reply = host.call("launch_agents", tasks=list(tasks), defaults={"isolation": "worktree", **defaults}, wait_s=160)
    assert {agent["status"] for agent in reply["agents"]} == {"finished"}
    return reply["batch_id"]


def names(rows):
    return [row["name"] for row in rows]


def subjects(world):
    return world.git("log", "--reverse", "--format=%s", "main..work").splitlines()


def check_runs(host, batch):
    return host.whole(batch, "log").count(" check: ")


def feature_part(name, needs=()):
    """A module that uses those it depends on, with a test and a line at the top of the changelog."""
    imports = "".join(f"from .{each} import VALUE as {each.upper()}\n" for each in needs)
    steps = [
        {
            "write": f"src/cachetools/{name}.py",
            "text": f"{imports}VALUE = {' + '.join(['1', *map(str.upper, needs)])}\n",
        },
        {"write": f"tests/test_{name}.py", "text": f"def test_it():\n    from cachetools.{name} import VALUE\n"},
        {"sh": f"sed -i '1i - Add {name}.' CHANGELOG.rst"},
        {"sh": f".venv/bin/pytest -q tests/test_{name}.py"},
    ]
    if name == "api":
        steps.append({"sh": "git add -A && git commit -qm 'Add api' -m 'In its own words.'"})
    return {"name": name, "prompt": script(*steps, f"Add {name}"), "depends_on": list(needs)}


def test_one_call_takes_a_feature_of_five_agents_to_five_commits(world, main_provider):
    python_project(world, world.project / ".venv")
    world.write("draft.txt", "the user's\n")
    world.git("add", "README.rst")
    before = sources(world.project), (world.project / ".git/index").read_bytes()
    tasks = [feature_part("core"), feature_part("cli"), feature_part("extra")]
    tasks += [feature_part("api", ["core"]), feature_part("top", ["api", "cli"])]
    reply = land(world.serve(), *tasks, checks=[".venv/bin/pytest -q"])
    assert reply["status"] == "finished", reply
    assert sorted(names(reply["landed"])) == ["api", "cli", "core", "extra", "top"]
    assert reply["kept_both"] == ["CHANGELOG.rst"]
    order = subjects(world)
    assert len(order) == 5
    assert order.index("Add core") < order.index("Add api") < order.index("Add top")
    assert "In its own words." in world.git("log", "work")
    assert set(world.git("log", "--format=%an %cn", "main..work").splitlines()) == {"Test Test"}
    assert (sources(world.project), (world.project / ".git/index").read_bytes()) == before
    assert not {"README.rst", "draft.txt"} & set(world.git("diff", "--name-only", "main", "work").split())
    world.git("commit", "-qm", "The user's")
    world.git("merge", "--no-edit", "work")
    assert world.read("CHANGELOG.rst").count("- Add ") >= 5
    assert world.execute(".venv/bin/pytest", "-q").returncode == 0
    eventually(lambda: not list((world.config_home / "worktrees").iterdir()))


def test_twenty_good_patches_land_with_one_run_of_the_checks(world, standin, host):
    world.commit()
    batch = finished_batch(host, *(task(f"t{n}", f"echo {n} > {n}.txt") for n in range(20)), checks=[NO_BAD])
    reply = host.call("merge_agent", agent_id=batch, branch="work")
    assert len(reply["landed"]) == len(subjects(world)) == 20
    assert check_runs(host, batch) == 1
    assert "Because." in world.git("log", "-1", "work")


@pytest.mark.parametrize("bad", [0, 12, 19])
@pytest.mark.slow
def test_one_bad_patch_among_twenty_is_found_and_named(world, standin, host, bad):
    world.commit()
    tasks = [task(f"t{n}", f"echo {'maybe' if n == bad else n} > {n}.txt") for n in range(20)]
    check = "! { test -e strict && grep -r maybe --include='*.txt' .; }"
    batch = finished_batch(host, *tasks, checks=[check], repairs=0)
    world.commit({"strict": ""})
    reply = host.call("merge_agent", agent_id=batch, branch="work")
    [culprit] = reply["not_landed"]
    assert (culprit["name"], culprit["output"], reply["status"]) == (f"t{bad}", f"./{bad}.txt:maybe", "errored")
    assert len(subjects(world)) == 19
    assert check_runs(host, batch) <= 7
    assert host.call("poll_agent", agent_id=f"t{bad}")["diff"]["state"] == "unmerged"


LIBRARY = {"lib.py": "def old():\n    return 1\n", "main.py": "import glob, runpy\nimport lib\n"}
RUN_ALL = "for f in *.py; do python3 $f || exit; done"
RENAME = "sed -i s/old/new/ lib.py"
CALL = "echo 'import lib; lib.old()' > use.py"


def test_a_patch_that_breaks_the_whole_goes_back_and_lands_when_repaired(world, standin, host):
    world.commit(LIBRARY | {".gitignore": "__pycache__\n"})
    tasks = [task("rename", RENAME), task("call", CALL, later="grep -q new lib.py && sed -i s/old/new/ use.py")]
    reply = host.call("merge_agent", agent_id=finished_batch(host, *tasks, checks=[RUN_ALL]), branch="work")
    assert names(reply["landed"]) == ["rename", "call"]
    assert subjects(world) == ["Add rename", "Add call"]
    assert world.git("show", "work:use.py") == "import lib; lib.new()\n"
    assert "has no attribute 'old'" in host.whole("call", "log")


def test_agents_that_conflict_on_one_line_each_need_one_repair(world, standin, host):
    world.commit({"list.txt": "items:\n"})
    edits = {name: f"sed -i 's/$/ {name}/' list.txt" for name in "abcd"}
    batch = finished_batch(host, *(task(name, edit, later=edit) for name, edit in edits.items()))
    assert len(host.call("merge_agent", agent_id=batch, branch="work")["landed"]) == 4
    assert world.git("show", "work:list.txt") == "items: a b c d\n"


@pytest.mark.parametrize(
    ("checks", "expected"), [([], ["a"]), (["true"], ["a", "b"]), (["test $(wc -l <log) -lt 3"], ["a"])]
)
def test_lines_added_at_one_place_are_both_kept_only_if_checks_pass(world, standin, host, checks, expected):
    world.commit({"log": "start\r\n"})
    tasks = [task(name, f"printf '{name}\\r\\n' >> log") for name in "ab"]
    reply = host.call("merge_agent", agent_id=finished_batch(host, *tasks, checks=checks, repairs=0), branch="work")
    assert names(reply["landed"]) == expected
    assert world.git("show", "work:log").split() == ["start", *expected]


def test_two_new_files_of_one_name_are_not_joined(world, standin, host):
    world.commit()
    batch = finished_batch(host, *(task(name, f"echo {name} > new") for name in "ab"), checks=["true"], repairs=0)
    assert "conflicts" in host.call("merge_agent", agent_id=batch, branch="work")["not_landed"][0]["reason"]


def test_a_branch_never_holds_the_users_uncommitted_work(world, standin, host):
    world.commit({"a.txt": "".join(f"{n}\n" for n in range(20))})
    world.write("a.txt", world.read("a.txt") + "private\n")
    world.write("draft.txt", "private\n")
    tasks = [task("fine", "sed -i 1s/0/zero/ a.txt"), task("draft", "echo more >> draft.txt")]
    reply = host.call("merge_agent", agent_id=finished_batch(host, *tasks, repairs=0), branch="work")
    assert (names(reply["landed"]), names(reply["not_landed"])) == (["fine"], ["draft"])
    assert "private" not in world.git("log", "-p", "work")


def test_commits_go_through_the_users_filters_and_keep_modes(world, standin, host):
    world.git("init", "-q")
    world.git("config", "filter.upper.clean", "tr a-z A-Z")
    world.git("config", "filter.upper.smudge", "tr A-Z a-z")
    world.commit({".gitattributes": "*.up filter=upper\n*.bat eol=crlf\n", "a.up": "one\n", "gone": ""})
    edit = "echo two >> a.up; printf 'x\\r\\n' > b.bat; echo : > 'r ü.sh'; chmod +x r*.sh; rm gone; ln -s a.up link"
    assert land(host, task("t", edit), checks=["grep -q one a.up"])["status"] == "finished"
    assert world.git("show", "work:a.up") == "ONE\nTWO\n"
    assert world.git("cat-file", "-s", "work:b.bat") == "2\n"
    assert world.git("ls-tree", "--format=%(objectmode)", "work").split() == ["100644"] * 3 + ["120000", "100755"]
    assert world.execute("git", "fsck").returncode == 0


def test_nothing_is_written_to_the_users_repository_unless_work_lands(world, standin, host):
    world.commit()
    before = git_files(world.project)
    reply = land(host, task("bad", "echo BAD > a.txt"), task("after", "touch b", depends_on=["bad"]), checks=[NO_BAD])
    assert [row["reason"].partition(":")[0] for row in reply["not_landed"]] == ["it is errored", "it is skipped"]
    assert git_files(world.project) == before


@pytest.mark.parametrize(
    ("branch", "cause"),
    [("main", "checked out"), ("other", "checked out"), ("main/x", "beside main"), ("a b", "name"), ("-x", "name")],
)
def test_a_branch_that_cannot_be_moved_is_refused_at_the_launch(world, standin, host, branch, cause):
    world.commit()
    world.git("worktree", "add", "-q", "../other")
    with pytest.raises(ToolError, match=cause):
        host.call("launch_agents", tasks=[task("t", "touch a")], branch=branch)


def test_a_branch_that_the_user_checks_out_meanwhile_stays_where_it_is(world, standin, host):
    world.commit()
    go = world.root / "go"
    tasks = [{"prompt": script({"force": "touch a"}, {"await": str(go)}, "Add a")}]
    batch = host.call("launch_agents", tasks=tasks, branch="work")["batch_id"]
    world.git("switch", "-qc", "work")
    go.touch()
    assert "checked out" in host.call("wait", agent_ids=[batch])["error"]["message"]
    world.git("switch", "-q", "main")
    assert subjects(world) == []
    assert len(host.call("merge_agent", agent_id=batch)["landed"]) == 1


def test_an_agent_that_has_landed_goes_on_from_the_branch(world, standin, host):
    world.commit()
    land(host, task("a", "touch a"), task("b", "touch b"))
    with pytest.raises(ToolError, match="git revert"):
        host.call("merge_agent", agent_id="a", undo=True)
    assert host.follow_up("a", script({"force": "cp b c"}, "Add c"))["files_changed"] == ["c"]
    host.call("merge_agent", agent_id="a")
    assert subjects(world)[2:] == ["Add c"]


def test_one_agent_lands_with_the_work_that_it_builds_on(world, standin, host):
    world.commit()
    finished_batch(host, task("first", "touch a"))
    finished_batch(host, task("second", "cp a b", depends_on=["first"]))
    host.call("merge_agent", agent_id="second", branch="work")
    assert subjects(world) == ["Add first", "Add second"]


def test_of_rivals_only_the_winner_lands(world, standin, host):
    world.commit()
    tasks = [task("long", "seq 9 > a"), task("short", "seq 2 > a")]
    reply = host.call("launch_agents", tasks=tasks, pick="smallest_diff", branch="work", wait_s=100)
    assert (reply["status"], names(reply["landed"]), subjects(world)) == ("finished", ["short"], ["Add short"])


def test_a_plain_wait_reports_a_landing_once_and_a_kill_ends_it(world, standin, host):
    world.commit()
    tasks = [task("quick", "touch a"), {"name": "slow", "prompt": script({"sleep": 100})}]
    host.call("launch_agents", tasks=tasks, branch="work", name="job")
    eventually(lambda: "landed" in host.call("poll_agent", agent_id="job"))
    assert host.call("kill_agent", agent_id="job")["status"] == "stopped"
    reply = host.call("wait", all=True)
    assert (names(reply["landed"]), names(reply["not_landed"])) == (["quick"], ["slow"])
    assert "landed" not in host.call("wait")


def test_a_merge_that_would_turn_the_checks_red_changes_nothing(world, standin, host):
    world.commit(LIBRARY | {".gitignore": "__pycache__\n"})
    finished_batch(host, task("rename", RENAME), task("call", CALL), checks=[RUN_ALL])
    assert host.call("merge_agent", agent_id="rename") == {"merged": ["lib.py"]}
    before = contents(world.project)
    failed = host.call("merge_agent", agent_id="call")["checks_failed"]
    assert ("has no attribute 'old'" in failed["output"], failed["failed_before"]) == (True, False)
    assert contents(world.project) == before
    world.write("broken.py", "1 / 0\n")
    assert host.call("merge_agent", agent_id="call")["checks_failed"]["failed_before"]
    assert host.call("merge_agent", agent_id="call", force=True) == {"merged": ["use.py"]}
    eventually(lambda: not list((world.config_home / "worktrees").iterdir()))


def test_the_tree_that_passed_is_not_checked_again(world, standin, host):
    world.commit()
    world.write("draft", "")
    runs = world.root / "runs"
    end = isolated(host, "touch a", checks=[f"echo >> {runs}"], sandbox="off")
    host.call("merge_agent", agent_id=end["id"])
    assert runs.read_text() == "\n"


def test_a_batch_merges_into_the_working_tree_as_one_and_is_undone_as_one(world, standin, host):
    world.commit({"log": "start\n"})
    batch = finished_batch(host, *(task(name, f"echo {name} | tee {name} >> log") for name in "abc"), checks=["true"])
    assert host.call("merge_agent", agent_id=batch) == {"merged": ["a", "b", "c", "log"], "kept_both": ["log"]}
    assert world.read("log") == "start\na\nb\nc\n"
    assert host.call("poll_agent", agent_id="b")["diff"]["state"] == "merged"
    host.call("merge_agent", agent_id=batch, undo=True)
    assert world.git("status", "--short") == ""
    assert host.call("merge_agent", agent_id="b")["merged"] == ["b", "log"]


def test_a_merge_that_outlasts_the_call_can_be_waited_for(world, standin):
    world.commit()
    host = world.serve(env={"SUBAGENT_WAIT_LIMIT_S": "1"})
    go = world.root / "go"
    check = f"while test -e moved && ! test -e {go}; do sleep 0.05; done"
    agent = host.launch(script({"force": "touch a"}, "done"), isolation="worktree", checks=[check], sandbox="off")
    eventually(lambda: host.status(agent) == "finished")
    world.write("moved", "")
    reply = host.call("merge_agent", agent_id=agent)
    assert reply["timed_out"]
    world.write("saved meanwhile", "")
    go.touch()
    assert eventually(lambda: host.call("wait", agent_ids=[reply["batch_id"]]).get("merged")) == ["a"]
    assert world.has("saved meanwhile")


def test_the_command_line_lands_and_merges_with_progress(world, standin):
    world.commit(LIBRARY | {".gitignore": "__pycache__\n"})
    plan = world.write("../tasks.json", [task("rename", RENAME), task("more", "touch more", depends_on=["rename"])])
    done = world.cli("run", "--tasks", plan, "--branch", "work", "--checks", RUN_ALL)
    assert done.returncode == 0, done.stderr
    assert "landed on work: more" in done.stdout
    assert "[merge] landed rename on work" in done.stderr

    world.write(plan, json.dumps({"name": "late", "tasks": [task("call", CALL, isolation="worktree", repairs=0)]}))
    assert world.cli("run", "--tasks", plan, "--checks", RUN_ALL).returncode == 0
    done = world.cli("merge", "late", "--branch", "work")
    assert done.returncode == 1
    assert "not landed: call" in done.stdout
    assert "| AttributeError" in done.stdout
    assert "[merge] check of 1 patch(es) on work" in done.stderr

    world.cli("run", "--name", "again", "--isolation", "worktree", "--checks", RUN_ALL, task("", CALL)["prompt"])
    world.git("merge", "work")
    done = world.cli("merge", "again")
    assert done.returncode == 1
    assert "passes without it" in done.stderr
    assert not os.path.exists(world.project / "use.py")


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_a_simulation_with_conflicts_bad_patches_kills_and_a_user(seed):
    assert simulate(seed)["landed"]


@pytest.mark.parametrize("checks", [[], ["test -e a"]])
def test_earlier_dependency_lands_with_a_branch_launch(world, standin, host, checks):
    world.commit()
    finished_batch(host, task("first", "echo 1 > a"))
    land(host, task("second", "cp a b", depends_on=["first"], checks=checks))
    assert subjects(world) == ["Add first", "Add second"]


def test_ignored_file_does_not_make_an_unchecked_tip(world, standin, host):
    world.commit({".gitignore": "*.local\n"})
    reply = land(host, task("t", "echo true > conf.local; echo '. ./conf.local' > app.sh"), checks=["sh app.sh"])
    assert "landed" not in reply


def test_merging_one_member_keeps_the_batchs_checks(world, standin, host):
    world.commit({"lib": "old\n"})
    tasks = (
        task("a", "touch a", checks=["grep -q old lib"]),
        task("b", "echo new > lib", depends_on=["a"], checks=["true"]),
    )
    land(host, *tasks, repairs=0)
    reply = host.call("merge_agent", agent_id="b")
    assert "landed" not in reply


def test_rejected_work_then_lands_and_leaves_the_working_tree(world, standin, host):
    world.commit({"f": "x\n"})
    batch = finished_batch(host, task("a", "echo a > f; touch a"), task("b", "echo b > f; touch b"), repairs=0)
    host.call("merge_agent", agent_id=batch, branch="work")
    host.follow_up("b", script({"force": "touch b2"}, "Add b"))
    host.call("merge_agent", agent_id="b")
    assert world.git("status", "--short") == ""


def test_landed_is_true_after_the_branch_is_deleted(world, standin, host):
    world.commit()
    batch = land(host, task("a", "touch a"))["batch_id"]
    world.git("branch", "-D", "work")
    host.call("merge_agent", agent_id=batch)
    assert "work" in world.git("branch")


def test_follow_up_after_the_branch_was_merged_and_deleted(world, standin, host):
    world.commit()
    land(host, task("a", "touch a"))
    world.git("merge", "work")
    world.git("branch", "-d", "work")
    end = host.follow_up("a", script({"force": "test -e a && touch has_a || touch lacks_a"}, "x"))
    assert end["files_changed"] == ["has_a"]


def test_dependency_that_landed_and_was_merged_is_not_replayed(world, standin, host):
    world.commit({"log": "start\n"})
    land(host, task("a", "echo a >> log"), task("b", "echo b >> log"), checks=["true"])
    world.git("merge", "work")
    before = world.read("log")
    reply = host.call("launch_agents", tasks=[task("c", "touch c", depends_on=["a"])], wait_s=60)
    assert reply["finished"][0]["status"] == "finished"
    host.call("merge_agent", agent_id="c")
    assert world.read("log") == before


def test_second_branch_conflict_is_not_called_landed(world, standin, host):
    world.commit({"f": "x\n"})
    world.git("switch", "-qc", "release")
    world.commit({"f": "release\n"})
    world.git("switch", "-q", "main")
    batch = land(host, task("a", "echo a > f; touch a"), repairs=0)["batch_id"]
    reply = host.call("merge_agent", agent_id=batch, branch="release")
    assert "landed" not in reply
    assert reply["status"] == "errored"


def test_only_one_rival_lands_after_a_repair(world, standin, host):
    world.commit({"f": "x\n"})
    tasks = [task("short", "echo s > f", later="seq 30 > f"), task("long", "seq 9 > g")]
    batch = host.call("launch_agents", tasks=tasks, pick="smallest_diff", wait_s=60)["batch_id"]
    world.commit({"f": "user\n"})
    host.call("merge_agent", agent_id=batch, branch="work")
    host.call("merge_agent", agent_id=batch, branch="work")
    assert subjects(world) == ["Add short"]


def test_force_without_a_winner_merges_at_most_one_rival(world, standin, host):
    world.commit()
    tasks = [task("a", "touch a"), task("b", "touch b")]
    reply = host.call(
        "launch_agents", tasks=tasks, defaults={"checks": ["false"], "repairs": 0}, pick="smallest_diff", wait_s=60
    )
    with pytest.raises(ToolError, match="none of the rivals"):
        host.call("merge_agent", agent_id=reply["batch_id"], force=True)


def test_in_place_batch_to_a_branch_says_why_nothing_landed(world, standin, host):
    world.commit()
    reply = host.call(
        "launch_agents", tasks=[{"prompt": script({"write": "a", "text": "a"}, "x"), "write_paths": ["a"]}], wait_s=60
    )
    with pytest.raises(ToolError, match="no work in a worktree"):
        host.call("merge_agent", agent_id=reply["batch_id"], branch="work")


def test_what_the_user_removed_after_a_landing_stays_removed(world, standin, host):
    world.commit()
    land(host, task("a", "echo 1 > a; echo 2 > junk"))
    world.git("merge", "work")
    world.git("rm", "-q", "junk")
    world.git("commit", "-qm", "Drop junk")
    finished_batch(host, task("c", "touch c", depends_on=["a"]))
    host.call("merge_agent", agent_id="c")
    assert not world.has("junk")
