"""An agent's copy shows what the user sees, and nothing done in it can harm the user's work or repository."""

import os
import re
import shutil
from pathlib import Path

import copy_fuzz
import pytest
from conftest import need
from lab.client import ToolError, eventually
from lab.copies import LINES, assert_nothing_stray, contents, git_files, isolated, merged, tree_of
from lab.model import script
from lab.world import SECRET

EDITED = LINES.replace("line 2\n", "the user's line\n")


@pytest.fixture
def dirty(world):
    """A checkout on a feature branch, with an edited file and an untracked one."""
    world.commit({"a.txt": LINES, "shared.txt": LINES})
    world.git("checkout", "-qb", "feature")
    world.commit({"feature.txt": "f\n", "shared.txt": LINES.replace("line 1\n", "feature\n")})
    world.write("a.txt", EDITED)
    world.write("notes.md", "notes\n")


@pytest.fixture
def remote(world, dirty):
    world.git("init", "-q", "--bare", "../remote.git")
    world.git("remote", "add", "origin", "../remote.git")
    world.git("push", "-q", "origin", "main", "feature")
    return world.root / "remote.git"


def output_in_copy(world, host, command, **arguments):
    isolated(host, f"({command}) > {world.root}/output 2>&1", **arguments)
    return world.read("../output")


def test_git_says_the_same_in_the_copy_as_in_the_checkout(world, standin, host, remote):
    world.write("staged.txt", "one\n")
    world.git("add", "staged.txt")
    world.write("staged.txt", "two\n")
    world.git("tag", "-am", "release", "v1")
    world.git("branch", "-qu", "origin/feature")
    identity = world.write(world.home / "work.inc", "[user]\nemail = work@localhost\n")
    world.git("config", "--global", f"includeIf.gitdir:{world.project}/.path", identity)
    questions = (
        "git status -sb; git diff; git diff --cached; git log --all --oneline; git describe; git config user.email"
    )
    assert output_in_copy(world, host, questions) == world.execute("sh", "-c", questions).stdout


@pytest.mark.parametrize(
    "move",
    [
        "git checkout -qfb fix main && git clean -fdq",
        "git stash -uq && git checkout -q main",
        "git stash -uq",
        "git reset -q --hard && git clean -fdq",
        "git reset -q --hard HEAD~1",
        "git checkout -q -- a.txt",
        "git restore .",
        "git stash push -q a.txt",
        "git add -A && git commit -qm all && git checkout -q main",
        "git add -A && git commit -qm all",
        "git reset -q --soft HEAD~1",
        "git stash -q && git checkout -q main && git commit -q --amend -m renamed",
        "git reset -q --hard main && git reset -q feature",
        "git -c core.hooksPath=/dev/null reset -q --hard",
        "echo notes.md >> .git/info/exclude",
        "rm -rf .git",
    ],
)
def test_moving_off_the_users_work_is_no_change_to_it(world, standin, host, dirty, move):
    expected, repository = contents(world.project) | {Path("b.txt"): (b"b\n", False)}, git_files(world.project)
    assert merged(host, f"{move} && echo b > b.txt") == ["b.txt"]
    assert contents(world.project) == expected
    assert git_files(world.project) == repository


def test_edits_made_after_moving_off_join_the_users(world, standin, host, dirty):
    merged(host, "git stash -uq; git checkout -q main; echo agent >> a.txt; echo agent >> shared.txt")
    assert world.read("a.txt") == EDITED + "agent\n"
    assert world.read("shared.txt") == LINES.replace("line 1\n", "feature\n") + "agent\n"


def test_edits_made_after_moving_off_conflict_where_they_meet_the_users(world, standin, host, dirty):
    agent = isolated(host, "git stash -uq; sed -i 's/^line 2$/agent/' a.txt; echo other > notes.md; touch b")["id"]
    assert host.call("merge_agent", agent_id=agent)["conflicts"] == ["a.txt", "notes.md"]
    host.follow_up(agent, script({"force": "echo redone >> notes.md"}, "done"))
    assert host.call("merge_agent", agent_id=agent) == {"merged": ["b", "notes.md"]}
    assert (world.read("a.txt"), world.read("notes.md")) == (EDITED, "notes\nredone\n")


def test_an_agent_may_rewrite_the_users_lines_around_a_stash_and_a_pop(world, standin, host, dirty):
    merged(host, "sed -i s/user/agent/ a.txt; git stash -uq; git stash pop -q; echo rewritten > notes.md")
    assert (world.read("a.txt"), world.read("notes.md")) == (EDITED.replace("user", "agent"), "rewritten\n")


def test_an_agent_may_take_back_the_users_work_by_its_own_edits(world, provider, host, dirty):
    steps = [{"read": "a.txt"}, {"edit": "a.txt", "old": "the user's line", "new": "line 2"}, {"sh": "rm notes.md"}]
    end = host.run(script(*steps, {"sh": "git commit -qam tidy"}, "done"), isolation="worktree")
    assert end["files_changed"] == ["a.txt", "notes.md"]


def test_a_file_written_after_git_clean_does_not_replace_the_users(world, standin, host, dirty):
    steps = script({"sh": "git clean -fdq"}, {"write": "notes.md", "text": "the agent's\n"}, "done")
    assert host.call("merge_agent", agent_id=host.run(steps, isolation="worktree")["id"])["conflicts"] == ["notes.md"]


@pytest.mark.parametrize(
    "lines",
    [
        ["git checkout HEAD~1 -- a.txt"],
        ["git restore --source=HEAD~1 ."],
        ["git commit -qam wip", "echo agent >> a.txt && git commit -qam more", "git revert --no-edit HEAD~1"],
        ["git status && git clean -fdq && echo agent > notes.md && git add notes.md"],
        ["git clean -fdq", "python3 -c \"open('notes.md', 'w').write('agent')\""],
    ],
)
def test_what_git_takes_from_history_or_cleans_away_never_replaces_the_users_work(world, standin, host, dirty, lines):
    world.commit({"a.txt": LINES + "committed\n"})
    world.write("a.txt", EDITED + "committed\n")
    world.git("rm", "-q", "--cached", "notes.md")
    world.git("commit", "-q", "--amend", "--no-edit")
    end = host.run(script(*({"sh": line} for line in lines), "done"), isolation="worktree", allow=["Bash"])
    host.call("merge_agent", agent_id=end["id"])
    assert world.read("a.txt").startswith(EDITED)
    assert world.read("notes.md") == "notes\n"


def test_an_edit_after_a_mixed_reset_is_made_to_the_files_that_stayed(world, standin, host):
    world.commit({"a.txt": LINES})
    world.commit({"a.txt": "debug 1\ndebug 2\n" + LINES})
    merged(
        host, "git reset -q HEAD~1; git checkout -qb tidy; sed -i /debug/d a.txt; echo fix >> a.txt; git commit -qam x"
    )
    assert world.read("a.txt") == LINES + "fix\n"


def test_what_the_agent_commits_in_a_folder_that_was_ignored_is_work(world, standin, host):
    world.commit({".gitignore": "generated\n"})
    world.write("generated/old", "")
    work = ": > .gitignore; echo x > generated/new; git add -A; git commit -qm x"
    assert merged(host, work) == [".gitignore", "generated/new"]


@pytest.mark.parametrize("swap", ["rm link && cp -r real link", "mv real new && ln -s new real"])
def test_links_and_folders_may_swap_places(world, standin, host, swap):
    (world.project / "link").symlink_to("real")
    world.commit({"real/file": "x\n"})
    before, agent = contents(world.project), isolated(host, swap)["id"]
    expected = contents(tree_of(host, agent))
    host.call("merge_agent", agent_id=agent)
    assert contents(world.project) == expected
    host.call("merge_agent", agent_id=agent, undo=True)
    assert contents(world.project) == before


def test_nothing_that_a_check_leaves_is_merged(world, standin, host):
    world.commit({".gitignore": ""})
    assert merged(host, "touch a", checks=["git init -q fixture; echo out > .gitignore; touch out"]) == ["a"]


def test_what_a_git_merge_or_revert_brings_is_work(world, standin, host, dirty):
    assert merged(host, "git revert --no-edit HEAD") == ["feature.txt", "shared.txt"]
    world.git("stash", "-uq")
    world.git("checkout", "-q", "main")
    assert merged(host, "git checkout -q feature; git checkout -q main; git merge -q feature") == [
        "feature.txt",
        "shared.txt",
    ]


def test_local_git_needs_no_approval_and_what_reaches_a_remote_does(world, provider, host, remote):
    world.write(".git/hooks/pre-commit", f"#!/bin/sh\ntouch {world.root}/hook-ran\n").chmod(0o755)
    local = ["git stash -u", "git checkout -b fix main", "touch b && git add b && git commit -m 'Add b'"]
    local += ["git reset --hard && git clean -fd && git branch -D feature", "git rebase main"]
    steps = script(*({"sh": line} for line in [*local, "git push origin fix"]), "done")
    summaries, end = host.answer_all(host.launch(steps, isolation="worktree"), "allow")
    assert [summary.partition("\n")[0] for summary in summaries] == ["git push origin fix"]
    assert end["files_changed"] == ["b"]
    assert world.git("diff", "--name-only", "main", "fix", cwd=remote) == "b\n"
    assert not world.has("../hook-ran")


@pytest.mark.parametrize(
    "line",
    [
        "git rebase --exec 'touch x' main",
        "git commit -F /etc/hostname",
        "git -c core.hooksPath=. commit -m x",
        "GIT_DIR=/elsewhere git commit -m x",
        "./git commit -m x",
        "git -C ../other commit -m x",
        "git merge -s own main",
        "git fetch",
    ],
)
def test_without_a_sandbox_git_that_could_reach_further_parks(world, standin, host, dirty, line):
    world.git("init", "-q", "../other")
    assert host.parked(host.launch(script({"sh": line}), isolation="worktree", sandbox="off"))["summary"] == line


def test_a_push_never_carries_the_users_uncommitted_work(world, standin, host, remote):
    world.write(".env", SECRET)
    one_file = "git checkout -qb one && echo b > b.txt && git add b.txt && git commit -qm b && git push -q origin one"
    assert output_in_copy(world, host, one_file) == ""
    assert world.git("diff", "--name-only", "feature", "one", cwd=remote) == "b.txt\n"
    everything = (
        "git config core.hooksPath .husky; git checkout -qb all; git add -A; git commit -qm x; git push origin all"
    )
    assert "not committed:\n.env\na.txt\nnotes.md\n" in output_in_copy(world, host, everything)
    assert "all" not in world.git("branch", cwd=remote)
    around = ["git push --no-verify origin all", "git -c core.hooksPath=x push origin all"]
    end = host.run(script(*({"sh": line} for line in around), "done"), isolation="worktree", allow=["Bash(git:*)"])
    assert len(end["denied"]) == 2


def test_the_users_own_push_hook_still_guards_a_push(world, standin, host, remote):
    world.write(".git/hooks/pre-push", "#!/bin/sh\nread ref rest; echo refused $ref; exit 1\n").chmod(0o755)
    assert "refused refs/heads/x" in output_in_copy(world, host, "git branch x; git push origin x")


def test_each_stash_is_private(world, standin, host):
    world.commit({"a.txt": LINES})
    world.write("a.txt", EDITED)
    world.git("stash", "-q")
    repository = git_files(world.project)
    assert merged(host, "git stash; git stash pop") == []
    meet = "touch {0}/{1}; until [ -e {0}/{2} ]; do sleep 0.02; done"
    lines = [f"echo {a} >> a.txt; git stash; {meet.format(world.root, a, b)}; git stash pop" for a, b in ("xy", "yx")]
    tasks = [{"name": f"t{n}", "prompt": script({"force": line}, "done")} for n, line in enumerate(lines)]
    host.call("launch_agents", tasks=tasks, defaults={"isolation": "worktree"}, wait_s=60)
    assert [host.whole(name, "diff")[-3:] for name in ("t0", "t1")] == ["+x\n", "+y\n"]
    assert git_files(world.project) == repository


@pytest.mark.parametrize("branch", ["-b fix", "--detach"])
def test_commits_that_the_agent_left_elsewhere_are_kept(world, standin, host, branch):
    world.commit()
    work = f"git checkout -q {branch}; echo precious > a; git add a; git commit -qm a; git checkout -q main"
    agent = isolated(host, work)["id"]
    assert f"kept: {agent}" in world.cli("prune").stdout
    kept, name = re.search(r"repository in (\S+): (\w+)", host.call("merge_agent", agent_id=agent)["warning"]).groups()
    shutil.rmtree(world.project / ".git")
    assert "+precious" in world.git("log", "-p", name, cwd=kept)


@pytest.mark.parametrize("move", ["true", "git reset -q --hard", "rm book.nb; git checkout -q book.nb"])
def test_what_a_clean_filter_drops_is_kept(world, standin, host, move):
    world.git("config", "--global", "filter.strip.clean", "grep -v ^output")
    notebook = LINES.replace("line 5\n", "line 5\noutput 5\n")
    world.commit({".gitattributes": "*.nb filter=strip\n", "book.nb": notebook})
    merged(host, f"{move}; echo more >> book.nb")
    assert world.read("book.nb") == notebook + "more\n"


def test_a_sparse_cone_is_kept_and_a_file_outside_it_gets_a_true_diff(world, standin, host):
    world.commit({"app/main.py": "a\n", "lib/util.py": "real\n", "docs/x": "x\n"})
    world.git("sparse-checkout", "set", "--sparse-index", "app")
    assert output_in_copy(world, host, "ls; git status -s") == "app\n"
    agent = isolated(host, "mkdir lib; echo new > lib/util.py")["id"]
    assert host.whole(agent, "diff").endswith("-real\n+new\n")
    assert merged(host, "git sparse-checkout set docs; echo y >> docs/x") == ["docs/x"]
    assert world.read("app/main.py") == "a\n"


def test_a_large_untracked_file_is_in_the_copy_and_in_no_repository(world, standin, host):
    world.commit()
    repository = git_files(world.project)
    for _ in range(2):
        data = world.write("data.bin", os.urandom(40 * 2**20))
        end = isolated(host, "touch a", checks=[f"cmp data.bin {shutil.copy(data, world.root)}", "echo x > data.bin"])
        assert (end["status"], end["files_changed"]) == ("finished", ["a"])
        assert host.call("merge_agent", agent_id=end["id"]) == {"merged": ["a"]}
        (world.project / "a").unlink()
    assert git_files(world.project) == repository
    assert sum(path.stat().st_size for path in (world.config_home / "state").rglob("*")) < 2**20


def test_an_edit_of_a_large_file_merges_unless_the_user_changed_it_too(world, standin, host):
    world.commit()
    rows = "".join(f"row {n}\n" for n in range(900_000))
    world.write("big.csv", rows)
    first, second = (isolated(host, "echo agent >> big.csv") for _ in range(2))
    assert first["diff"]["lines"] == 1
    host.call("merge_agent", agent_id=first["id"])
    assert world.read("big.csv") == rows + "agent\n"
    host.call("merge_agent", agent_id=first["id"], undo=True)
    world.write("big.csv", rows + "user\n")
    assert host.call("merge_agent", agent_id=second["id"])["conflicts"] == ["big.csv"]


def test_the_users_git_gc_has_no_effect(world, standin, host, dirty):
    world.git("add", "-A")
    collect = (
        "git reset -q; git checkout -q --detach main; git branch -qD feature; git reflog expire --expire=now --all"
    )
    check = f"touch litter {world.root}/checking; until [ -e {world.root}/go ]; do sleep 0.02; done; git log -p"
    first = {"name": "a", "prompt": script({"force": "echo x >> a.txt"}, "done"), "isolation": "worktree"}
    second = {"name": "b", "prompt": script({"force": "tail -n 1 a.txt > b"}, "done"), "depends_on": ["a"]}
    host.call("launch_agents", tasks=[first | {"checks": [check]}, second])
    eventually(lambda: world.has("../checking"))
    assert world.execute("sh", "-c", f"{collect}; git gc -q --prune=now; touch ../go").returncode == 0
    assert host.end("b")["files_changed"] == ["a.txt", "b"]
    world.git("gc", "-q", "--prune=now")
    assert host.call("merge_agent", agent_id="b") == {"merged": ["a.txt", "b"]}
    assert world.read("a.txt") == EDITED + "x\n"


def test_work_merges_into_a_new_clone_at_the_same_path(world, standin, remote):
    world.commit({"unpushed.txt": "u\n"})
    host = world.serve(cwd=world.root)
    steps = script(
        {"force": f"touch {world.root}/up"}, {"await": f"{world.root}/go"}, {"force": "echo x >> a.txt"}, "ok"
    )
    agent = host.launch(steps, isolation="worktree", cwd="project")
    eventually(lambda: world.has("../up"))
    shutil.rmtree(world.project)
    world.git("clone", "-q", remote, world.project, cwd=world.root)
    world.write("../go", "")
    assert host.end(agent)["files_changed"] == ["a.txt"]
    assert host.call("merge_agent", agent_id=agent) == {"merged": ["a.txt"]}
    assert world.read("a.txt") == LINES + "x\n"


@pytest.mark.parametrize("elsewhere", ["gitdir", "project"])
def test_work_merges_across_file_systems(world, standin, elsewhere):
    folder = world.root / elsewhere
    folder.mkdir(exist_ok=True)
    need(world.execute("mount", "-t", "tmpfs", "none", folder).returncode == 0, "mount")
    try:
        world.git("init", "-q", *([f"--separate-git-dir={folder}/git"] if elsewhere == "gitdir" else []))
        world.commit({"a.txt": LINES})
        assert merged(world.serve(), "echo x >> a.txt; touch b", checks=["git log -p"]) == ["a.txt", "b"]
        assert world.git("status", "--porcelain") == " M a.txt\n?? b\n"
    finally:
        world.execute("umount", "-l", folder)


def test_an_unlocked_git_crypt_repository(world, standin, host):
    need(shutil.which("git-crypt"), "git-crypt")
    world.commit()
    world.git("crypt", "init")
    world.commit({".gitattributes": "vault.txt filter=git-crypt diff=git-crypt\n", "vault.txt": "plain\n"})
    for base in ({}, {"base": "HEAD"}):
        assert output_in_copy(world, host, "cat vault.txt; git status -s", **base) == "plain\n"
    merged(host, "echo more >> vault.txt; git commit -qam more")
    assert world.read("vault.txt") == "plain\nmore\n"


def test_an_lfs_clone_that_has_only_pointers_and_no_remote(world, standin, host):
    need(shutil.which("git-lfs"), "git-lfs")
    world.git("lfs", "install", "--skip-repo")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
    world.commit({".gitattributes": "*.bin filter=lfs -text\n", "absent.bin": pointer, "present.bin": "content\n"})
    assert output_in_copy(world, host, "cat absent.bin present.bin; git status -s") == pointer + "content\n"
    assert output_in_copy(world, host, "cat absent.bin present.bin", base="HEAD") == pointer + "content\n"
    world.write("present.bin", "changed\n")
    repository = git_files(world.project)
    assert merged(host, "echo new > present.bin") == ["present.bin"]
    assert git_files(world.project) == repository


def test_unreadable_files_and_read_only_folders(world, standin, as_user):
    as_user()
    world.commit({".gitignore": "cache\n"})
    world.write("locked", "mine").chmod(0)
    os.mkfifo(world.project / "pipe")
    host = world.serve()
    agent = isolated(host, "echo x > locked")["id"]
    assert host.call("merge_agent", agent_id=agent)["conflicts"] == ["locked"]
    host.call("merge_agent", agent_id=agent, discard=True)
    isolated(host, "mkdir -p cache/a/b; touch cache/a/b/c; chmod -R a-w cache; chmod 0 cache/a")
    assert world.cli("prune").returncode == 0
    assert_nothing_stray(world)


@pytest.mark.parametrize("step", [{"sh": "sed -i s/1/2/ dev.tfvars"}, {"force": "sed -i s/1/2/ dev.tfvars"}])
def test_a_secret_file_that_is_granted_by_name_merges(world, standin, host, step):
    world.commit({"dev.tfvars": "size = 1\n"})
    end = host.run(script(step, "done"), isolation="worktree", allow=["Edit(dev.tfvars)", "Read(dev.tfvars)"])
    assert end["status"] == "finished"
    assert host.call("merge_agent", agent_id=end["id"]) == {"merged": ["dev.tfvars"]}


def test_no_edit_damages_the_other_lines_of_a_latin_1_file(world, provider, host):
    world.commit({"menu.txt": b"caf\xe9\nold\n"})
    host.run(script({"read": "menu.txt"}, {"edit": "menu.txt", "old": "old", "new": "new"}, "done"), allow=["Edit"])
    assert (world.project / "menu.txt").read_bytes().startswith(b"caf\xe9\n")


def test_submodules_and_nested_repositories_are_as_in_the_checkout(world, standin, host):
    world.commit({"lib.txt": LINES})
    for name in ("../library", "nested"):
        world.git("clone", "-q", ".", name)
    for name in ("library", "unused"):
        world.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(world.root / "library"), name)
    world.git("commit", "-qm", "submodules")
    world.git("submodule", "deinit", "-q", "unused")
    for name in ("library", "nested"):
        world.write(f"{name}/lib.txt", EDITED)
    questions = "ls . library nested; git submodule status; git status -s; git -C library diff; git -C nested log"
    assert output_in_copy(world, host, questions) == world.execute("sh", "-c", questions).stdout
    repository = git_files(world.project)
    work = (
        "cd library; git stash -q; echo x >> lib.txt; git commit -qam x; cd ../nested; git reset -q --hard; touch new"
    )
    assert merged(host, work, checks=["git -C library log"]) == ["library/lib.txt", "nested/new"]
    assert (world.read("library/lib.txt"), world.read("nested/lib.txt")) == (EDITED + "x\n", EDITED)
    assert git_files(world.project) == repository
    assert output_in_copy(world, host, "cat library/lib.txt", base="HEAD") == LINES
    assert merged(host, "git -c protocol.file.allow=always submodule update -q --init unused; cp unused/lib.txt a") == [
        "a"
    ]


@pytest.mark.parametrize("kind", ["sha256", "shallow", "linked worktree", "conflicted"])
def test_other_kinds_of_checkout(world, standin, kind):
    world.git("init", "-q", *(["--object-format=sha256"] if kind == "sha256" else []))
    world.commit({"a.txt": LINES})
    world.commit({"b.txt": "b\n"})
    other = world.root / "an 'odd' \"name\": é"
    if kind == "linked worktree":
        world.git("worktree", "add", "-qb", "linked", other)
    else:
        world.git("clone", "-q", *(["--depth=1"] if kind == "shallow" else []), f"file://{world.project}", other)
    if kind == "conflicted":
        world.execute(
            "sh", "-c", "echo 1 > b.txt; git stash; echo 2 > b.txt; git commit -am 2; git stash pop", cwd=other
        )
    world.write(other / "a.txt", EDITED)
    host = world.serve(cwd=other)
    assert merged(host, "git reset -q --hard; echo x >> a.txt", checks=["git log -p", "git fsck"]) == ["a.txt"]
    assert world.read(other / "a.txt") == EDITED + "x\n"


def test_base_starts_a_copy_from_a_commit_without_the_uncommitted_work(world, standin, host, dirty):
    assert output_in_copy(world, host, "ls; git status -s; cat a.txt", base="main") == "a.txt\nshared.txt\n" + LINES
    assert merged(host, "echo x >> a.txt; echo x >> shared.txt", base="main") == ["a.txt", "shared.txt"]
    assert world.read("a.txt") == EDITED + "x\n"
    assert world.read("shared.txt").startswith("feature\n")
    for base in ("nowhere", "--all", "HEAD:a.txt"):
        with pytest.raises(ToolError, match="names no commit"):
            isolated(host, "true", base=base)
    with pytest.raises(ToolError, match="base needs isolation"):
        host.launch("x", base="main")


def test_a_file_that_the_user_renamed_meanwhile_gets_the_edit(world, standin, host):
    world.commit({"old.txt": LINES})
    agent = isolated(host, "echo x >> old.txt")["id"]
    world.git("mv", "old.txt", "new.txt")
    assert host.call("merge_agent", agent_id=agent) == {"merged": ["new.txt"]}


def test_output_that_the_agent_then_ignores_leaves_its_diff(world, standin, host):
    world.commit()
    steps = script({"force": "seq 99 > output"}, "done", {"force": "echo output > .gitignore"}, "done")
    assert host.run(steps, isolation="worktree", max_diff_lines=9)["files_changed"] == [".gitignore"]


def test_a_redo_does_not_repeat_a_dependency_that_is_merged_already(world, standin, host):
    world.commit({"a.txt": LINES})
    first = {"name": "a", "prompt": script({"force": "echo first >> a.txt"}, "done"), "isolation": "worktree"}
    second = {"name": "b", "prompt": script({"force": "sed -i 's/^line 2$/second/' a.txt"}, "ok"), "depends_on": ["a"]}
    host.call("launch_agents", tasks=[first, second], wait_s=60)
    host.call("merge_agent", agent_id="a")
    world.write("a.txt", EDITED + "first\n")
    assert host.call("merge_agent", agent_id="b")["conflicts"] == ["a.txt"]
    host.follow_up("b", script("seen"))
    assert re.findall(r"(?m)^\+\w+$", host.whole("b", "log")) == ["+second"]


def test_a_read_only_reviewer_has_no_diff(world, standin, host):
    world.commit()
    writer = {"name": "w", "prompt": script({"force": "touch a"}, "done"), "isolation": "worktree"}
    reviewer = {"prompt": script("fine"), "read_only": True, "depends_on": ["w"]}
    assert "diff" not in host.call("launch_agents", tasks=[writer, reviewer], wait_s=60)["finished"][1]


def test_twenty_edits_of_one_file_all_merge_from_two_servers_at_once(world, standin):
    world.commit({"a.txt": "".join(f"line {n}\n" for n in range(200))})
    hosts = [world.serve(), world.serve()]
    tasks = [{"prompt": script({"force": f"sed -i 's/^line {n}5$/agent/' a.txt"}, "ok")} for n in ["", *range(1, 20)]]
    agents = hosts[0].call("launch_agents", tasks=tasks, defaults={"isolation": "worktree"}, wait_s=120)["agents"]
    calls = [
        (host, host.begin_call("merge_agent", agent_id=each["agent_id"])) for host, each in zip(hosts * 10, agents)
    ]
    assert [host.result(call) for host, call in calls] == [{"merged": ["a.txt"]}] * 20
    assert world.read("a.txt").count("agent") == 20


@pytest.mark.slow
def test_random_work_in_a_copy_of_a_random_checkout_loses_nothing_of_the_users(world, standin):
    assert copy_fuzz.run(world, range(25))["merged"] > 15


def test_unmerged_work_of_version_0_2_merges_and_is_cleaned_up(world, old_release, host):
    crlf = LINES.replace("\n", "\r\n")
    world.commit({"a.txt": LINES, ".gitattributes": "* text=auto\n", "crlf.txt": crlf, ".gitignore": "out\n"})
    world.write("a.txt", EDITED)
    world.write("notes.md", "notes\n")
    steps = {
        "plain": [{"force": "echo plain >> a.txt; sed -i 's/line 5/agent/' crlf.txt"}, {"write": "out", "text": "o"}],
        "moved": [{"force": "git checkout -q --detach main; touch moved"}],
        "continued": [{"force": "touch continued"}],
    }
    for name, work in steps.items():
        assert old_release("run", "--isolation", "worktree", "--name", name, script(*work, "done")).returncode == 0
    rivals = [{"name": f"r{n}", "prompt": script({"force": f"seq {n} > r{n}"}, "done")} for n in (1, 2)]
    old_release("run", "--tasks", world.write("../tasks.json", {"tasks": rivals, "pick": "smallest_diff"}))
    assert old_release("merge", "r1").returncode == 0
    world.git("gc", "-q", "--prune=now")

    assert world.cli("ps").stdout.count("unmerged work") == 3
    world.write(tree_of(host, "plain") / "by-hand", "x")
    reply = host.call("merge_agent", agent_id="plain")
    assert reply.get("merged") == ["a.txt", "by-hand", "crlf.txt"], reply
    assert Path(re.search(r"see (\S+): out", reply["warning"])[1], "out").read_text() == "o"
    assert (world.read("a.txt"), world.read("crlf.txt")) == (EDITED + "plain\n", crlf.replace("line 5", "agent"))
    assert host.call("merge_agent", agent_id="moved") == {"merged": ["moved"]}
    assert host.call("merge_agent", agent_id="r2") == {"merged": ["r2"]}
    host.follow_up("continued", script({"force": "touch more"}, "done"))
    assert host.call("merge_agent", agent_id="continued") == {"merged": ["continued", "more"]}
    assert_nothing_stray(world)
