"""Each way to install, on the oldest and the newest Python, away from the checkout."""

import json
import os
import shutil
import sys

import pytest
from conftest import need
from lab.client import eventually, only_end
from lab.model import script
from lab.world import REPOSITORY, TOOLS

OFFLINE = ("--no-index", "--find-links", TOOLS / "wheels", "-q")


def succeed(world, *command, **options):
    done = world.execute(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def source_repository(world):
    source = world.root / "source"
    for name in ("subagent_mcp.py", "pyproject.toml", "README.md"):
        world.write(source / name, (REPOSITORY / name).read_bytes())
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "release"]):
        world.git(*words, cwd=source)
    return source


def install_as(world, form, python):
    """Returns the command that starts the product."""
    need((TOOLS / "wheels").exists(), "the wheels that scripts/test fetches")
    place, source = world.root / "my tools", source_repository(world)
    place.mkdir()
    if form == "file":
        return [python, shutil.copy(source / "subagent_mcp.py", place)]
    if form == "zipapp":
        return [python, succeed(world, sys.executable, REPOSITORY / "scripts/build-zipapp", place / "app.pyz").strip()]
    if form == "shiv":
        succeed(world, sys.executable, "-m", "shiv", "-c", "subagent-mcp", "-o", place / "app.pyz", *OFFLINE, source)
        return [python, place / "app.pyz"]
    succeed(world, python, "-m", "venv", place)
    package = f"git+file://{source}"
    if form == "wheel":
        succeed(world, sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", world.root / "dist", source)
        [package] = (world.root / "dist").iterdir()
    succeed(world, place / "bin/python", "-m", "pip", "install", *OFFLINE, package)
    return [place / "bin/subagent-mcp"]


@pytest.mark.parametrize("age", ["oldest", "newest"])
@pytest.mark.parametrize("form", ["wheel", "git", "zipapp", "shiv", "file"])
@pytest.mark.slow
def test_the_main_job_runs(world, both, form, age):
    python = TOOLS / f"python-{age}/bin/python"
    need(python.exists(), f"the {age} Python, which scripts/test installs with micromamba")
    world.command = install_as(world, form, python)
    world.write("in.txt", "PLUM\n")
    host = world.serve()
    for provider in ("claude", "codex"):
        agent = host.launch(script({"read": "in.txt"}, {"write": provider, "text": "x\n"}, "done"), provider=provider)
        assert provider in host.parked(agent)["summary"]
        assert only_end(host.call("respond_permission", agent_id=agent, decision="allow", wait_s=60))["files_changed"]
        assert host.follow_up(agent, script("again"))["final_output"] == "again"
        assert "PLUM" in world.model.requests[-1]["text"]
    assert world.cli("ruleset", "init").returncode == world.cli("route", "coding").returncode == 0


@pytest.mark.parametrize("form", ["wheel", "zipapp", "file"])
def test_setup_works_from_a_path_with_spaces_and_with_a_desktop_apps_path(world, both, form):
    world.command = install_as(world, form, os.path.realpath(sys.executable))
    succeed(world, *world.command, "setup", "--approve-tools")
    launch = {"prompt": script({"say": "AGENT", "then": "-SAYS"}), "provider": "codex", "wait_s": 60}
    prompt = script({"call": "launch_agent", "input": launch}, {"echo": True})
    thin = world.env["PATH"].split(":")[1]
    assert "AGENT-SAYS" in succeed(world, world.bin / "claude", "-p", prompt, PATH=thin)


def test_the_zipapp_is_reproducible(world):
    for name in "ab":
        succeed(world, sys.executable, REPOSITORY / "scripts/build-zipapp", name)
    assert (world.project / "a").read_bytes() == (world.project / "b").read_bytes()


@pytest.mark.parametrize(("form", "setting"), [("git", "1"), ("git", "0"), ("wheel", "1")])
@pytest.mark.slow
def test_a_newer_tag_at_the_git_source_is_mentioned_once(world, standin, form, setting):
    world.command = install_as(world, form, sys.executable)
    world.git("tag", "v99.0.0", cwd=world.root / "source")
    world.write(
        world.bin / "git", f'#!/bin/sh\necho "$@" >> {world.root}/git-calls\nexec {shutil.which("git")} "$@"'
    ).chmod(0o755)
    hosts = [world.serve(env={"SUBAGENT_UPDATE_CHECK": setting}) for _ in range(2)]
    first = hosts[0].call("launch_agent", prompt=script("ok"))
    if (form, setting) == ("git", "1"):
        assert "99.0.0" in eventually(lambda: first.get("notice") or hosts[0].call("list_agents").get("notice"))
        hosts[1].run(script("ok"))
        assert not any("notice" in host.call("list_agents") for host in hosts)
        assert world.read("../git-calls").count("ls-remote") == 1
    else:
        assert "notice" not in hosts[0].call("wait")
        assert not world.has("../git-calls")


@pytest.mark.parametrize(
    ("part", "line", "fault"),
    [
        ("Part 3: Model", "x = run_program", "in Model, may not use run_program from Runtime"),
        ("Part 8: Workspace", "x = Run", "in Workspace, may not use Run from Owner"),
        ("Part 10: Owner", "x = 'codex'", "in Owner, names a provider"),
    ],
)
def test_the_outline_holds_each_part_to_its_rules(world, part, line, fault):
    text = (REPOSITORY / "subagent_mcp.py").read_text().replace(f"# {part}\n", f"# {part}\n{line}\n")
    done = world.execute(sys.executable, REPOSITORY / "scripts/outline", world.write("m.py", text))
    assert done.returncode == 1
    assert fault in done.stderr


def test_the_demo_runs(world, both):
    shown = succeed(world, sys.executable, REPOSITORY / "scripts/demo", "--inside")
    assert all(subject in shown.partition("$ git log")[2] for subject in ("Mend the total", "Add tax", "Add a README"))
    assert "id_rsa [dangerous" in shown


def test_a_lone_file_is_registered_to_start_from_its_bytecode_and_runs_nothing_of_the_projects(world, standin):
    succeed(world, *install_as(world, "file", os.path.realpath(sys.executable)), "setup")
    entry = json.loads(world.read("../home/.claude.json"))["mcpServers"]["subagent-mcp"]
    for name in ("-c", "json.py", "subagent_mcp.py"):
        world.write(name, "open('ran', 'w')")
    host = world.serve(command=[entry["command"], *entry["args"]])
    assert host.run(script("ok"), detach=True)["final_output"] == "ok"
    assert not world.has("ran")
    assert list(world.root.glob("my tools/__pycache__/*.pyc"))
