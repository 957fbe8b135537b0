"""Worktrees, checks, rivals and merges, in real repositories."""

import re
import stat
from pathlib import Path

import pytest
from lab.client import ToolError, eventually
from lab.copies import LINES, assert_nothing_stray, contents, isolated, tree_of
from lab.model import script
from lab.world import SECRET


def test_three_rivals_over_both_clis_and_the_winner_is_merged(world, both, host):
    world.commit({"app.txt": LINES, "check.sh": "grep -q FIXED app.txt || { echo NO-FIX-FOUND; exit 1; }\n"})
    fix = {"sh": "sed -i 's/^line 2$/FIXED/' app.txt"}
    tasks = [
        {"name": "wrong", "provider": "claude", "prompt": script({"sh": "echo x > other"}, "done")},
        {"name": "repairs", "provider": "codex", "prompt": script({"sh": "touch notes"}, "first try", fix, "repaired")},
        {"name": "large", "provider": "claude", "prompt": script(fix, {"sh": "seq 50 > extra"}, "done")},
    ]
    reply = host.call(
        "launch_agents", tasks=tasks, defaults={"checks": ["sh check.sh"]}, pick="smallest_diff", wait_s=120
    )
    wrong, repairs, large = reply["finished"]
    assert wrong["error"]["kind"] == "checks_failed"
    assert wrong["checks"][0]["output"] == "NO-FIX-FOUND"
    assert repairs["final_output"] == "repaired"
    assert "NO-FIX-FOUND" in world.model.heard("codex")
    assert large["status"] == "finished"
    assert reply["winner"] == repairs["id"]

    world.write("app.txt", LINES.replace("line 19", "the user's edit"))
    assert host.call("merge_agent", agent_id=reply["winner"]) == {"merged": ["app.txt", "notes"]}
    assert world.read("app.txt") == LINES.replace("line 19", "the user's edit").replace("line 2\n", "FIXED\n")
    assert world.git("status", "--porcelain") == " M app.txt\n?? notes\n"
    assert_nothing_stray(world)
    assert "+50" in host.whole("large", "diff")
    assert host.call("merge_agent", agent_id="large") == {"merged": ["extra"]}


def test_with_no_valid_rival_each_reason_is_given(world, standin, host):
    world.commit()
    commands = {"empty": "true", "big": "seq 9 > a", "secret": "echo x > .env.local", "fenced": "mkdir ci; touch ci/x"}
    tasks = [{"name": name, "prompt": script({"force": command}, "done")} for name, command in commands.items()]
    tasks.append({"name": "renamer", "prompt": script({"force": "mkdir ci; git mv README.md ci/"}, "done")})
    limits = {"max_diff_lines": 5, "forbidden_paths": ["ci"], "repairs": 0}
    reply = host.call("launch_agents", tasks=tasks, defaults=limits, pick="first_valid", wait_s=60)
    words = ["empty", "9 lines", "secrets", "forbidden_paths", "forbidden_paths"]
    assert "winner" not in reply
    assert all(word in why for word, why in zip(words, reply["no_winner"].values()))
    with pytest.raises(ToolError, match="secrets"):
        host.call("merge_agent", agent_id="secret")


def test_first_valid_stops_the_rest(world, standin, host):
    world.commit()
    tasks = [{"prompt": script({"sleep": 999})}, {"prompt": script({"write": "a", "text": "x"}, "done")}]
    reply = host.call("launch_agents", tasks=tasks, pick="first_valid", wait_s=60)
    assert [end["status"] for end in reply["finished"]] == ["stopped", "finished"]
    assert reply["winner"] == reply["agents"][1]["agent_id"]


ODD_WORK = r"""
git mv moved.txt 'new name.txt'; rm gone.txt; chmod +x run.sh; printf '\0\1\377' > blob.bin; printf '\0new' > old.bin
printf 'a\r\nB\r\n' > crlf.txt; printf 'lf\n' > lf.txt; printf 'x\r\n' > new-crlf.txt; ln -s run.sh link
git add -A; git -c core.hooksPath=/dev/null -c commit.gpgSign=false commit -qm mine
printf x > "$(printf 'tab\there "q" é\nnl')"; printf x > ./-dash; printf x > "$(printf 'bad\377')"; printf x > '*'
rm becomes-folder; mkdir becomes-folder; echo x > becomes-folder/in; rm -r becomes-file; echo x > becomes-file
echo end >> hidden.txt
touch "$(git rev-parse --git-dir)/index.lock"
"""
HOSTILE_CONFIG = {
    **dict.fromkeys(("diff.noprefix", "diff.mnemonicPrefix", "commit.gpgSign", "core.splitIndex"), "true"),
    **dict.fromkeys(("diff.external", "core.fsmonitor", "gpg.program", "core.pager"), "/bin/false"),
    **dict.fromkeys(("core.autocrlf", "core.safecrlf", "diff.suppressBlankEmpty", "user.useConfigOnly"), "true"),
    "color.ui": "always",
    "diff.renames": "false",
    "diff.context": "9",
    "apply.whitespace": "error",
    "status.showUntrackedFiles": "no",
    "alias.add": "!false",
    "core.quotePath": "false",
}


def test_every_kind_of_change_survives_and_the_users_git_config_plays_no_part(world, standin, host):
    files = {"moved.txt": LINES, "crlf.txt": "a\r\nb\r\n", "old.bin": b"\0old", "hidden.txt": LINES, "gone.txt": "g\n"}
    world.commit(files | dict.fromkeys(("run.sh", "becomes-folder", "becomes-file/in"), "x\n"))
    world.git("update-index", "--assume-unchanged", "hidden.txt")
    world.write("hidden.txt", "an edit that git is told to overlook\n" + LINES).chmod(0o600)
    plain = isolated(host, ODD_WORK)["id"]
    for key, value in HOSTILE_CONFIG.items():
        world.git("config", "--global", key, value)
    for hook in ("post-checkout", "reference-transaction", "post-index-change"):
        world.write(f".git/hooks/{hook}", "#!/bin/sh\ntouch hook-ran\nexit 1\n").chmod(0o755)
    work = ODD_WORK.replace("git ", "git -c core.fsmonitor= -c core.hooksPath=/dev/null -c core.safecrlf=false ")
    agent = isolated(host, work)["id"]
    patch = world.cli("diff", agent).stdout
    assert patch == world.cli("diff", plain).stdout
    assert "rename to new name.txt" in patch
    assert "GIT binary patch" in patch

    expected, index = contents(tree_of(host, agent)), (world.project / ".git/index").read_bytes()
    assert world.cli("merge", agent).returncode == 0
    assert contents(world.project) == expected
    assert (world.project / ".git/index").read_bytes() == index
    assert world.read("hidden.txt").startswith("an edit")
    assert world.read("crlf.txt") == "a\r\nB\r\n"
    assert stat.S_IMODE((world.project / "hidden.txt").stat().st_mode) == 0o600


def test_the_worktree_starts_from_what_the_user_sees(world, standin, host):
    world.commit(
        {"pkg/a": "committed\n", "gone": "", ".gitignore": ".env\nbuild\n", ".worktreeinclude": "\ufeff.env\r\n"}
    )
    world.write("pkg/a", "staged\n")
    world.git("add", "pkg/a")
    for path, text in {"pkg/a": "dirty\n", "pkg/new": "untracked\n", ".env": SECRET, "build/x": ""}.items():
        world.write(path, text)
    (world.project / "gone").unlink()
    before = world.git("status", "--porcelain"), world.git("diff", "--cached")
    checks = ["test -s ../.env && test ! -e ../build && test ! -e ../gone", "touch litter; echo formatted >> a"]
    world.permit(allow=["Read(.env)"])
    end = isolated(host, "cat a new > seen; : > ../.gitignore", cwd="pkg", checks=checks)
    assert (end["status"], end["files_changed"]) == ("finished", [".gitignore", "pkg/seen"])
    assert (world.git("status", "--porcelain"), world.git("diff", "--cached")) == before
    assert host.follow_up(end["id"], script("again"))["files_changed"] == [".gitignore", "pkg/seen"]
    host.call("merge_agent", agent_id=end["id"])
    assert (world.read("pkg/seen"), world.read("pkg/a")) == ("dirty\nuntracked\n", "dirty\n")


def test_a_conflict_changes_nothing_and_the_agent_can_redo_its_work(world, standin, host):
    world.commit({"app.txt": LINES, "other.txt": "o\n"})
    agent = isolated(host, "sed -i 's/line 5$/agent/' app.txt; echo more >> other.txt")["id"]
    world.write("app.txt", LINES.replace("line 5\n", "user\n"))
    before = contents(world.project)
    assert host.call("merge_agent", agent_id=agent)["conflicts"] == ["app.txt"]
    assert world.cli("merge", agent).returncode == 1
    assert contents(world.project) == before
    assert world.serve(env={"STANDIN_DIES": "1"}).follow_up(agent, "redo it")["status"] == "errored"
    assert "not yet redone" in world.cli("merge", agent).stderr
    host.follow_up(agent, script({"force": "sed -i 's/^user$/user and agent/' app.txt"}, "redone"))
    assert host.whole(agent, "log").count("+agent") == 2
    assert "diff-1.patch" in host.end(agent)["warnings"][0]
    assert host.call("merge_agent", agent_id=agent) == {"merged": ["app.txt", "other.txt"]}
    assert "user and agent" in world.read("app.txt")
    assert world.read("other.txt") == "o\nmore\n"


def test_a_merge_keeps_the_users_line_endings_and_passes_over_a_repository_with_no_commit(world, standin, host):
    crlf = LINES.replace("\n", "\r\n")
    world.commit({".gitattributes": "* text=auto\n", "app.txt": crlf})
    world.git("init", "-q", "scratch")
    host.call("merge_agent", agent_id=isolated(host, "sed -i 's/line 5/agent/' app.txt")["id"])
    assert world.read("app.txt") == crlf.replace("line 5", "agent")


def test_a_worktree_in_which_another_agent_works_is_not_merged(world, standin, host):
    world.commit()
    agent = isolated(host, "touch a")["id"]
    host.launch(script({"await": "never"}), cwd=str(tree_of(host, agent)), name="guest")
    with pytest.raises(ToolError, match=r"guest .* is at work"):
        host.call("merge_agent", agent_id=agent)


def test_edits_made_after_a_server_died_during_the_checks_are_kept(world, standin, host):
    world.commit()
    agent = host.launch(script({"force": "touch a"}, "done"), isolation="worktree", checks=["sleep 785"])
    eventually(lambda: world.is_running("sleep 785"))
    world.write(tree_of(host, agent) / "by-hand", "x")
    host.kill()
    assert world.cli("merge", "--force", agent).stdout == "merged: a, by-hand\n"


def test_a_delegates_edits_are_in_its_parents_diff(world, main_provider, host):
    world.commit()
    child = {"prompt": script({"sleep": 1}, {"sh": "touch by-child"}, "done")}
    steps = script({"call": "launch_agent", "input": child}, "done")
    end = host.run(steps, isolation="worktree", can_delegate=True, checks=["true"])
    assert end["files_changed"] == ["by-child"]


def test_a_losing_rivals_patch_outlives_pruning_and_gits_own(world, standin, host):
    world.commit()
    world.configure(historyDays=0)
    tasks = [{"name": f"r{n}", "prompt": script({"force": f"seq {n} > f{n}"}, "done")} for n in (1, 2)]
    host.call(
        "merge_agent", agent_id=host.call("launch_agents", tasks=tasks, pick="smallest_diff", wait_s=60)["winner"]
    )
    world.cli("prune")
    world.git("gc", "-q", "--prune=now")
    assert host.call("merge_agent", agent_id="r2") == {"merged": ["f2"]}


def test_long_answers_of_many_failed_rivals_still_come_through(world, standin, host):
    world.commit()
    tasks = [{"name": f"{n}" + "r" * 60, "prompt": script({"say": "x", "times": 30_000})} for n in range(16)]
    host.call("launch_agents", tasks=tasks, defaults={"checks": ["false"], "repairs": 0}, pick="smallest_diff")
    assert [len(host.call("wait", all=True, verbose=True)["finished"]) for _ in tasks] == [1] * 16


def test_merging_a_dependency_and_then_its_dependent_gives_the_dependents_result(world, standin, host):
    world.commit()
    tasks = [
        {"name": "a", "prompt": script({"force": "touch tmp; echo broken > README.md"}, "done")},
        {"name": "b", "prompt": script({"force": "rm tmp; echo hello > README.md; touch b"}, "done")},
    ]
    host.call(
        "launch_agents", tasks=[tasks[0] | {"isolation": "worktree"}, tasks[1] | {"depends_on": ["a"]}], wait_s=60
    )
    host.call("merge_agent", agent_id="a")
    host.follow_up("a", script("an answer to a question"))
    host.call("merge_agent", agent_id="b")
    assert world.git("status", "--porcelain") == "?? b\n"


def test_a_merge_never_overwrites_an_ignored_file_or_a_claimed_one(world, standin, host):
    world.commit({".gitignore": "local.cfg\n"})
    agent = isolated(host, ": > .gitignore; echo theirs > local.cfg")["id"]
    world.write("local.cfg", "mine\n")
    assert host.call("merge_agent", agent_id=agent)["conflicts"] == ["local.cfg"]
    assert world.read("local.cfg") == "mine\n"
    (world.project / "local.cfg").unlink()
    host.launch(script({"await": "never"}), name="owner", write_paths=[".gitignore"])
    with pytest.raises(ToolError, match="held by owner"):
        host.call("merge_agent", agent_id=agent)


FAIL_AT_THIRD_FILE = """
rename, count = product.replace_file, [0]
def replace_file(source, target):
    count[0] += "/new/" in source
    if count[0] == 3 and "/new/" in source:
        {}
    rename(source, target)
product.replace_file = replace_file
"""


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), 9)", "raise OSError(28, 'No space left')"])
def test_a_merge_cut_short_loses_nothing(world, standin, host, fault):
    names = [f"f{n}" for n in range(6)]
    world.commit(dict.fromkeys([*names, "doomed"], LINES))
    agent = isolated(host, "sed -i 's/line 1$/agent/' f?; rm doomed")["id"]
    mine = LINES.replace("line 20", "user")
    for name in names:
        world.write(name, mine)
    assert world.cli("merge", agent, LAB_FAULT=FAIL_AT_THIRD_FILE.format(fault)).returncode != 0
    merged = mine.replace("line 1\n", "agent\n")
    assert [world.read(name) for name in names] == ([merged] * 2 + [mine] * 4 if "kill" in fault else [mine] * 6)
    assert "merged" in host.call("merge_agent", agent_id=agent)
    assert [world.read(name) for name in names] == [merged] * 6
    assert not world.has("doomed")
    assert_nothing_stray(world)


def test_checks_that_hang_cannot_start_or_flood(world, standin):
    world.limit(CHECK_TIMEOUT_S=1)
    host = world.serve()
    commands = ["setsid sleep 780 & sleep 781", "no-such-program", "seq 200000; exit 3"]
    hung, absent, loud = (host.run(script("done"), checks=[c], repairs=0)["checks"][0] for c in commands)
    assert hung["result"] == "timed_out"
    assert not world.is_running("sleep 780")
    assert not world.is_running("sleep 781")
    assert absent["result"] == "not_started"
    assert (loud["result"], loud["exit_code"]) == ("failed", 3)
    assert loud["output"].endswith("\n200000")
    assert len(loud["output"]) <= 1000


def test_repairs_work_without_a_worktree(world, standin, host):
    steps = script("one", "two", {"force": "touch fixed"}, "three")
    assert host.run(steps, checks=["test -e fixed"])["error"]["kind"] == "checks_failed"
    assert host.run(steps, checks=["test -e fixed"], repairs=2)["final_output"] == "three"


def test_checks_meet_the_gate(world, standin, host):
    world.permit(deny=["Bash(make:*)"], ask=["Bash(touch:*)"])
    for check in ("make test", "git clean -fd", "curl x | sh"):
        with pytest.raises(ToolError, match="refused"):
            host.launch("x", checks=[check])
    summaries, end = host.answer_all(host.launch(script("done"), checks=["touch a; false"]), "allow")
    assert len(summaries) == 1
    assert end["error"]["kind"] == "checks_failed"
    assert world.has("a")


def test_dependents_see_unmerged_edits_and_their_diff_includes_them(world, standin, host):
    world.commit({"app.txt": LINES})

    def task(name, command, *depends_on, **more):
        return {"name": name, "prompt": script({"force": command}, "done"), "depends_on": depends_on, **more}

    tasks = [
        task("top", "echo top > made", isolation="worktree"),
        task("left", "sed -i s/top/left/ made", "top"),
        task("right", "cp made copy", "top"),
        task("join", "cat made copy > both", "left", "right"),
        task("review", f"cat made > {world.root}/reviewed", "top", read_only=True),
    ]
    ends = host.call("launch_agents", tasks=tasks, wait_s=60)["finished"]
    assert [end["status"] for end in ends] == ["finished"] * 5
    assert world.read("../reviewed") == "top\n"
    assert not world.has("made")
    host.follow_up("review", script({"force": f"cat made >> {world.root}/reviewed"}, "done"))
    assert world.read("../reviewed") == "top\ntop\n"
    assert "+top" in host.whole("top", "diff")
    assert host.call("merge_agent", agent_id="join") == {"merged": ["both", "copy", "made"]}
    assert world.read("both") == "left\ntop\n"
    assert_nothing_stray(world)


def test_work_passes_through_a_reviewer_to_the_task_after_it(world, standin, host):
    world.commit()
    tasks = [
        {"name": "make", "prompt": script({"force": "echo made > a"}, "done"), "isolation": "worktree"},
        {"name": "review", "prompt": script("fine"), "read_only": True, "depends_on": ["make"]},
        {"name": "fix", "prompt": script({"force": "cp a b"}, "done"), "depends_on": ["review"]},
    ]
    host.call("launch_agents", tasks=tasks, wait_s=60)
    assert host.call("merge_agent", agent_id="fix") == {"merged": ["a", "b"]}


def test_dependencies_whose_patches_clash_end_in_conflict(world, standin, host):
    world.commit()
    tasks = [{"name": n, "prompt": script({"force": f"echo {n} > x"}, "done"), "isolation": "worktree"} for n in "ab"]
    tasks.append({"prompt": "x", "depends_on": ["a", "b"]})
    error = host.call("launch_agents", tasks=tasks, wait_s=60)["finished"][2]["error"]
    assert error["kind"] == "conflict"
    assert error["message"].endswith("clashes in x")


def test_twenty_launches_from_two_servers_leave_twenty_worktrees_and_then_nothing(world, standin):
    world.commit()
    hosts = [world.serve(), world.serve()] * 10
    prompts = [script({"write": f"f{n}", "text": "x"}, "done") for n in range(20)]
    calls = [
        host.begin_call("launch_agent", prompt=p, isolation="worktree", wait_s=90) for host, p in zip(hosts, prompts)
    ]
    ids = [host.result(call)["agent_id"] for host, call in zip(hosts, calls)]
    assert len({tree_of(hosts[0], agent) for agent in ids}) == 20
    calls = [host.begin_call("merge_agent", agent_id=ids[n], discard=n >= 10) for n, host in enumerate(hosts)]
    assert [next(iter(host.result(call))) for host, call in zip(hosts, calls)] == ["merged"] * 10 + ["discarded"] * 10
    assert sorted(world.git("status", "--porcelain").split()[1::2]) == [f"f{n}" for n in range(10)]
    assert_nothing_stray(world)


def test_outside_git_it_is_an_error_and_a_repository_with_no_commit_works(world, standin, host):
    with pytest.raises(ToolError, match="needs a git checkout"):
        isolated(host, "touch ran")
    world.git("init", "-q")
    assert host.call("merge_agent", agent_id=isolated(host, "touch a")["id"]) == {"merged": ["a"]}


def test_a_repository_that_the_agent_made_is_never_lost(world, standin, host):
    world.commit()
    world.git("clone", "-q", ".", "../library")
    end = isolated(host, f"git clone -q {world.root}/library inner", repairs=0)
    with pytest.raises(ToolError, match="repository of its own"):
        host.call("merge_agent", agent_id=end["id"])
    assert (tree_of(host, end["id"]) / "inner/README.md").exists()


def test_removal_does_not_follow_links(world, standin, host):
    world.commit()
    marker = world.write("../target/marker", "x")
    host.call("merge_agent", agent_id=isolated(host, f"ln -s {marker.parent} node_modules")["id"], discard=True)
    assert marker.exists()
    assert_nothing_stray(world)


def test_writing_in_the_main_checkout_is_denied(world, standin, host):
    world.commit()
    steps = [{"write": str(world.project / "x"), "text": ""}, {"sh": f"git -C {world.project} stash"}]
    steps.append({"sh": f"cd {world.project} && git commit -am x"})
    end = host.run(script(*steps, "done"), isolation="worktree", allow=["Bash"])
    assert len(end["denied"]) == 3
    assert "main checkout" in end["denied"][0]
    assert not world.has("x")


def test_a_deleted_worktree_ends_the_run_with_a_reason(world, standin, host):
    world.commit()
    end = isolated(host, 'rm -rf "$PWD"')
    assert end["status"] == "errored"
    assert "is gone" in end["error"]["message"]
    world.cli("prune")
    assert_nothing_stray(world)


def test_prune_keeps_unmerged_work_even_if_it_was_interrupted(world, standin, host):
    world.commit()
    world.configure(historyDays=0)
    host.call("merge_agent", agent_id=isolated(host, "touch merged")["id"])
    isolated(host, "true")
    steps = script({"force": f"echo precious > a; touch {world.root}/began"}, {"await": "never"})
    agent = host.launch(steps, isolation="worktree")
    eventually(lambda: world.has("../began"))
    host.kill()
    assert world.cli("prune").stdout == f"removed 1 worktree(s) and 2 past agent(s)\nkept: {agent}\n"
    assert world.cli("merge", agent).stdout == "merged: a\n"
    assert world.read("a") == "precious\n"


def test_what_a_server_had_no_time_to_delete_goes_at_the_next_prune(world):
    kept = world.write("../elsewhere/kept.txt", "mine")
    tree = world.write(world.config_home / "worktrees/.trash/0a1b2c/deep/file", "x").parent
    (tree / "link").symlink_to(kept.parent)
    assert world.cli("prune").returncode == 0
    assert not list((world.config_home / "worktrees").iterdir())
    assert kept.read_text() == "mine"


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_ignored_files_that_the_agent_wrote_outlive_its_worktree(world, standin, host, is_interrupted):
    world.commit({".gitignore": "build/\nout/\nmodules/\nlink\n"})
    work = [{"write": "build/a", "text": "A"}, {"write": "draft/b", "text": "B"}, {"sh": "rm -rf out && mv draft out"}]
    litter = [
        {"sh": f"ln -s {world.home} link; chmod -R u+w .; rm -rf modules"},
        {"force": f"mkdir modules; touch modules/x build/x {world.root}/up"},
    ]
    steps = script(*work, *litter, {"await": f"{world.root}/go"}, "done")
    agent = host.launch(steps, isolation="worktree", allow=["Bash"])
    eventually(lambda: world.has("../up"))
    if is_interrupted:
        host.kill()
    else:
        world.write("../go", "")
        assert host.end(agent)["warnings"][0].endswith(": build/a, out/b")
        host.close()
    assert f"kept: {agent}" in world.cli("prune").stdout
    kept = Path(re.search(r"see (\S+): build/a, out/b", world.cli("merge", agent).stdout)[1])
    assert_nothing_stray(world)

    world.cli("send", agent, script({"write": "build/a", "text": "later"}, "done"))
    assert world.cli("merge", "--discard", agent).returncode == 0
    assert contents(kept) == {Path("build/a"): (b"A", False), Path("out/b"): (b"B", False)}


def test_a_check_that_rewrites_the_work_does_not_pass_until_the_agent_has_run_it(world, standin, host):
    world.commit()
    formatter, reporter = "sed -i 's/x=1/x = 1/' f.py", "sh -c 'date +%N | dd of=$0.xml' report"
    steps = script({"write": "f.py", "text": "x=1\n"}, {"force": reporter}, "done")
    end = host.run(steps, isolation="worktree", checks=[formatter, "grep -q ' = ' f.py", reporter])
    assert end["error"] == {"kind": "checks_failed", "message": "The checks rewrote f.py, and that was undone."}
    assert host.follow_up(end["id"], script({"sh": formatter}, "done"))["status"] == "finished"
    assert host.call("merge_agent", agent_id=end["id"]) == {"merged": ["f.py", "report.xml"]}
    assert world.read("f.py") == "x = 1\n"


def test_a_check_may_not_rewrite_what_the_agent_changed_through_a_program_either(world, standin, host):
    world.commit({"a": "old\n"})
    end = isolated(host, "echo bad > a", checks=["sed -i s/bad/good/ a"], repairs=0)
    assert end["error"]["kind"] == "checks_failed"


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_work_that_could_not_be_captured_is_not_called_empty(world, standin, is_interrupted):
    world.commit()
    host = world.serve(cwd=world.root)
    steps = script({"force": f"touch f {world.root}/up"}, {"await": f"{world.root}/go"}, "done")
    agent = host.launch(steps, isolation="worktree", cwd="project")
    eventually(lambda: world.has("../up"))
    world.project.rename(world.root / "moved")
    if is_interrupted:
        host.kill()
        host = world.serve(cwd=world.root)
        assert host.call("kill_agent", agent_id=agent)["status"] == "stopped"
    world.write(world.root / "go", "")
    assert host.end(agent)["diff"]["state"] == "unmerged"


def test_killing_an_interrupted_agent_shows_its_work_and_its_unread_messages(world, standin, host):
    world.commit()
    agent = host.launch(script({"force": f"touch n {world.root}/up"}, {"sleep": 999}), isolation="worktree")
    eventually(lambda: world.has("../up"))
    host.call("send_message", agent_id=agent, message="unread")
    host.kill()
    successor = world.serve()
    assert successor.call("list_agents")["agents"][0]["unmerged"]
    successor.call("kill_agent", agent_id=agent)
    end = successor.end(agent)
    assert (end["files_changed"], end["diff"]["state"], end["undelivered"]) == (["n"], "unmerged", ["unread"])


def test_a_reviewer_is_told_how_to_see_the_work_that_it_depends_on(world, standin):
    world.commit()
    world.write("README.md", "the user's own edit\n")
    host = world.serve(env={"STANDIN_PROMPTS": str(world.root / "prompts")})
    writer = {"name": "writer", "isolation": "worktree", "prompt": script({"write": "zebra", "text": "z\n"}, "done")}
    reviewer = {"name": "reviewer", "read_only": True, "depends_on": ["writer"], "prompt": script({"sleep": 999})}
    host.call("launch_agents", tasks=[writer, reviewer])
    told = eventually(lambda: world.has("../prompts") and world.read("../prompts").splitlines()[1:])[0]
    assert "changed zebra and answered" in told
    words = re.search(r"`git (diff \w+ \w+)`", told)[1].split()
    assert world.git(*words, "--name-only", cwd=tree_of(host, "reviewer")) == "zebra\n"


def test_the_diff_of_a_live_agent_is_its_work_so_far_and_its_pages_belong_together(world, standin, host):
    world.commit()
    steps = [{"force": "seq 6000 > b"}, {"await": f"{world.root}/go"}, {"force": "echo x > a"}]
    agent = host.launch(script(*steps, "done"), isolation="worktree")
    eventually(lambda: "+6000" in world.cli("diff", agent).stdout)
    so_far, first = world.cli("diff", agent).stdout, host.call("poll_agent", agent_id=agent, part="diff")
    world.write("../go", "")
    assert host.end(agent)["files_changed"] == ["a", "b"]
    rest = host.call("poll_agent", agent_id=agent, part="diff", offset=first["next_offset"])
    assert first["text"] + rest["text"] == so_far
    assert "+x" in host.whole(agent, "diff")


def test_work_can_still_be_had_after_its_project_has_moved(world, standin, host):
    world.commit()
    agent = isolated(host, "echo x > a")["id"]
    host.close()
    moved = world.project.rename(world.root / "moved")
    assert "+x" in world.cli("diff", agent, cwd=moved).stdout
    assert agent in world.cli("prune", cwd=moved).stdout
    patch = re.search(
        r"moved or deleted; put it back, or `git apply` (\S+)", world.cli("merge", agent, cwd=moved).stderr
    )[1]
    world.git("apply", patch, cwd=moved)
    assert (moved / "a").read_text() == "x\n"


def test_unmerged_work_is_listed_until_it_is_merged(world, standin, host):
    world.commit()
    agent = isolated(host, "echo x > a")["id"]
    assert host.call("list_agents")["agents"][0]["unmerged"]
    assert all(f"unmerged work: {agent} in {world.project}" in world.cli(word).stdout for word in ("ps", "uninstall"))
    host.call("merge_agent", agent_id=agent)
    assert "unmerged" not in host.call("list_agents")["agents"][0]
    assert agent not in world.cli("ps").stdout
