"""The diff of an agent that worked in place, and undoing that or a merge."""

import os
import time

import pytest
from lab.client import ToolError, eventually
from lab.copies import LINES, contents, git_files, isolated
from lab.model import script
from lab.world import SECRET

PROGRAM = """python3 -c "open('made', 'w').write('m'); open('a.txt', 'a').write('agent\\\\n')" """


def undo(host, agent):
    return host.call("merge_agent", agent_id=agent, undo=True)


def test_a_merge_is_undone_beside_later_work_and_can_be_made_again(world, standin, host):
    world.commit({"a.txt": LINES, "gone": "g\n"})
    world.write("a.txt", "before\n" + LINES)
    agent = isolated(host, "echo agent >> a.txt; rm gone; mkdir new; touch new/file")["id"]
    host.call("merge_agent", agent_id=agent)
    world.write("a.txt", world.read("a.txt").replace("line 9\n", "since\n"))
    world.commit({"later": ""})
    world.git("gc", "-q", "--prune=now")
    with_work = contents(world.project)
    assert world.cli("undo", agent).stdout == "undone: a.txt, gone, new/file\n"
    assert world.read("a.txt") == "before\n" + LINES.replace("line 9\n", "since\n")
    assert (world.has("gone"), world.has("new")) == (True, False)
    with pytest.raises(ToolError, match="undone already"):
        undo(host, agent)
    host.call("merge_agent", agent_id=agent)
    assert contents(world.project) == with_work


@pytest.mark.parametrize("place", [{"isolation": "worktree"}, {}], ids=["in a copy", "in place"])
def test_a_private_file_that_was_deleted_comes_back_private(world, standin, host, place):
    world.commit({"public": "p\n"})
    world.write("diary", "mine\n").chmod(0o600)
    modes = {name: (world.project / name).stat().st_mode for name in ("diary", "public")}
    prompt = script({"sh": "rm diary public"}, "done")
    agent = host.run(prompt, allow=["Bash", "Edit"], **place)["id"]
    if place:
        host.call("merge_agent", agent_id=agent)
    assert undo(host, agent) == {"undone": ["diary", "public"]}
    assert {name: (world.project / name).stat().st_mode for name in modes} == modes


def test_a_committed_private_file_that_a_program_deleted_comes_back_private(world, standin, host):
    diary = world.write("diary", "mine\n")
    diary.chmod(0o600)
    os.utime(diary, (1e9, 1e9))  # git rereads a file that is as new as its index
    world.commit()
    prompt = script({"sh": "python3 -c \"import os; os.remove('dia' + 'ry')\""}, "done")
    assert undo(host, host.run(prompt, allow=["Bash(python3:*)"])["id"]) == {"undone": ["diary"]}
    assert diary.stat().st_mode & 0o777 == 0o600


def test_an_undo_that_conflicts_changes_nothing(world, standin, host):
    world.commit({"a.txt": LINES})
    agent = isolated(host, "echo agent >> a.txt; touch b")["id"]
    with pytest.raises(ToolError, match="not merged"):
        undo(host, agent)
    host.call("merge_agent", agent_id=agent)
    world.write("a.txt", LINES + "agent, improved\n")
    before = contents(world.project)
    assert undo(host, agent)["conflicts"] == ["a.txt"]
    assert world.cli("undo", agent).returncode == 1
    assert contents(world.project) == before


def test_each_of_an_agents_merges_is_undone_in_turn(world, standin, host):
    world.commit()
    agent = isolated(host, "echo 1 > first")["id"]
    host.call("merge_agent", agent_id=agent)
    host.follow_up(agent, script({"force": "touch second"}, "done"))
    host.call("merge_agent", agent_id=agent)
    assert undo(host, agent) == {"undone": ["second"]}
    world.git("apply", undo(host, agent)["patch"])
    assert world.read("first") == "1\n"


def test_undoing_a_dependent_takes_back_its_dependencies_too(world, standin, host):
    world.commit()
    first = {"name": "a", "prompt": script({"force": "echo a > a"}, "done"), "isolation": "worktree"}
    second = {"name": "b", "prompt": script({"force": "echo b > b"}, "done"), "depends_on": ["a"]}
    host.call("launch_agents", tasks=[first, second], wait_s=60)
    host.call("merge_agent", agent_id="b")
    with pytest.raises(ToolError, match="task that depends on it"):
        undo(host, "a")
    assert undo(host, "b") == {"undone": ["a", "b"]}
    assert host.call("merge_agent", agent_id="b") == {"merged": ["a", "b"]}


@pytest.mark.parametrize("is_checkout", [True, False])
def test_in_place_what_programs_wrote_is_the_agents_and_what_came_between_is_not(world, provider, host, is_checkout):
    for name in ("a.txt", "theirs.txt"):
        world.write(name, LINES)
    if is_checkout:
        world.commit()
    repository = git_files(world.project)
    steps = [{"sh": PROGRAM}, {"hold": "between"}, {"write": "written", "text": "w\n"}, {"sh": "python3 -V"}]
    agent = host.launch(script(*steps, "done"), allow=["Bash(python3:*)", "Edit"])
    eventually(lambda: "between" in world.model.held)
    eventually(lambda: "+agent" in host.whole(agent, "diff"))
    world.write("theirs.txt", "user\n")
    world.write("a.txt", "user\n" + world.read("a.txt"))
    host.run(script({"sh": "touch by-another"}, "done"), allow=["Edit"])
    world.model.release("between")
    end = host.end(agent)
    assert end["files_changed"] == ["a.txt", "made", "written"]
    assert end["diff"] == {"lines": 3, "state": "applied"}
    assert "user" not in host.whole(agent, "diff")
    assert undo(host, agent) == {"undone": ["a.txt", "made", "written"]}
    assert (world.read("a.txt"), world.read("theirs.txt")) == ("user\n" + LINES, "user\n")
    assert world.has("by-another")
    assert not git_files(world.project).keys() - repository.keys() - {world.project / ".git/opencode"}


def test_a_file_that_another_agent_writes_during_a_command_is_not_the_agents(world, standin, host):
    world.commit()
    world.write(".gitignore", "signs\n")
    world.write("slow.sh", "mkdir signs; until [ -e signs/go ]; do sleep 0.02; done; touch mine")
    agent = host.launch(script({"sh": "sh slow.sh"}, "done"), allow=["Bash"])
    eventually(lambda: world.has("signs"))
    host.run(script({"write": "ours", "text": "x"}, "done"), allow=["Edit"])
    world.serve().launch(script({"write": "far", "text": "x"}, {"await": "never"}), allow=["Edit"])
    eventually(lambda: world.has("far"))
    world.write("signs/go", "")
    assert host.end(agent)["files_changed"] == ["mine"]


def test_undo_in_place_restores_uncommitted_and_ignored_files_over_several_runs(world, standin, host):
    world.commit({"a.txt": LINES, ".gitignore": "local.cfg\n"})
    for name in ("a.txt", "notes.md", "local.cfg"):
        world.write(name, "never committed\n")
    before = contents(world.project)
    agent = host.run(script({"sh": "rm notes.md; echo x > local.cfg"}, "done"), allow=["Bash", "Edit"])["id"]
    assert host.follow_up(agent, script({"sh": PROGRAM}, "done"))["files_changed"] == ["a.txt", "made"]
    with_work = contents(world.project)
    assert undo(host, agent) == {"undone": ["a.txt", "local.cfg", "made", "notes.md"]}
    assert contents(world.project) == before
    host.call("merge_agent", agent_id=agent)
    assert contents(world.project) == with_work


def test_lines_that_the_user_reworked_between_commands_are_not_undone(world, standin, host):
    world.commit({"a.txt": LINES})
    agent = host.run(script({"sh": "echo agent >> a.txt"}, "done"), allow=["Edit"])["id"]
    world.write("a.txt", LINES + "agent, improved\n")
    host.follow_up(agent, script({"sh": "sed -i 1d a.txt"}, "done"))
    assert undo(host, agent)["conflicts"] == ["a.txt"]


def test_the_work_of_an_interrupted_agent_can_be_undone(world, standin, host):
    world.commit({"a.txt": LINES})
    agent = host.launch(script({"sh": PROGRAM}, {"await": "never"}), allow=["Bash"])
    eventually(lambda: "+agent" in host.whole(agent, "diff"))
    with pytest.raises(ToolError, match="wait for it first"):
        undo(host, agent)
    host.kill()
    assert world.cli("undo", agent).stdout == "undone: a.txt, made\n"


def test_an_undo_says_so_if_an_action_was_cut_short(world, standin, host):
    world.commit({"a.txt": LINES})
    agent = host.launch(script({"sh": PROGRAM}, {"sh": "touch half; sleep 786"}), allow=["Bash", "Edit"])
    eventually(lambda: world.has("half"))
    host.kill()
    assert "what that one wrote is not undone" in world.cli("undo", agent).stdout


@pytest.mark.parametrize(
    "line", [": > .gitignore && sh ../touch.sh", "git add -f app/local.db", "mv app web", "git checkout -q old"]
)
def test_ignored_files_that_come_into_view_are_not_the_agents(world, standin, host, line):
    world.commit({"app/main.py": "m\n"})
    world.git("branch", "old")
    world.commit({".gitignore": ".env\n/app/local.db\n"})
    world.plant_secrets()
    world.write("app/local.db", "rows")
    world.write("../touch.sh", "touch app/local.db")
    time.sleep(0.05)
    end = host.run(script({"sh": f"{line} && touch made"}, "done"), allow=["Bash", "Edit"])
    assert SECRET not in host.whole(end["id"], "diff")
    undo(host, end["id"])
    assert world.has(".env")
    assert [path.read_text() for path in world.project.glob("*/local.db")] == ["rows"]
    assert list(world.project.glob("*/main.py")) == [world.project / "app/main.py"]


def test_a_large_file_that_a_program_changed_is_named_and_never_undone_blindly(world, standin, host):
    world.commit()
    world.write("made", b"x" * 9 * 2**20)
    end = host.run(script({"sh": PROGRAM}, "done"), allow=["Bash"])
    assert end["files_changed"] == ["a.txt", "made"]
    assert undo(host, end["id"])["conflicts"] == ["made"]
