"""Helpers for the tests of agents' copies."""

import os
from pathlib import Path

from .client import eventually
from .model import script

LINES = "".join(f"line {n}\n" for n in range(1, 21))


def isolated(host, command, **arguments):
    return host.run(script({"force": command}, "done"), isolation="worktree", **arguments)


def tree_of(host, agent):
    return Path(host.call("poll_agent", agent_id=agent)["worktree"])


def contents(root):
    paths = [path for path in root.rglob("*") if ".git" not in path.parts[len(root.parts) :]]
    files = [path for path in paths if path.is_symlink() or not path.is_dir()]
    return {
        p.relative_to(root): os.readlink(p) if p.is_symlink() else (p.read_bytes(), os.access(p, os.X_OK))
        for p in files
    }


def assert_nothing_stray(world):
    assert len(world.git("worktree", "list").splitlines()) == 1
    assert world.git("for-each-ref", "--format=%(refname)") == "refs/heads/main\n"
    eventually(lambda: not list((world.config_home / "worktrees").iterdir()))
    assert not list(world.project.glob(".git/subagent*"))
    assert not list(world.project.glob(".git/worktrees/*"))


def merged(host, command, **arguments):
    """Run a command in a copy, and merge. Returns the files that arrived."""
    end = isolated(host, command, **arguments)
    assert end["status"] == "finished", end
    reply = host.call("merge_agent", agent_id=end["id"])
    assert "merged" in reply, reply
    return [] if reply["merged"] is True else reply["merged"]


def git_files(checkout):
    """Every file under `.git`, with its bytes."""
    return {path: path.read_bytes() for path in (checkout / ".git").rglob("*") if path.is_file()}
