"""What an agent can be given: MCP servers, images, and wider grants."""

import base64
import sys
from pathlib import Path

import pytest
from lab import notebook
from lab.client import ToolError, eventually
from lab.model import script
from lab.world import SECRET, server_as_toml

PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC")


def entry_in(world):
    words = [notebook.__file__, str(world.root / "calls")]
    return {"command": sys.executable, "args": words, "env": {"NOTEBOOK_KEY": SECRET}}


def use(tool, text):
    return {"call": tool, "server": "notebook", "input": {"text": text}}


def servers_in(world):
    return [line for line in world.processes().values() if Path(notebook.__file__).name in line]


def test_each_call_to_a_users_server_meets_the_gate_and_it_ends_with_the_run(world, main_provider, host):
    approved = 'default_tools_approval_mode = "approve"\ntools.jot.approval_mode = "approve"\n'
    world.add_server(main_provider, "notebook", entry_in(world), approved)
    world.add_server(main_provider, "other", entry_in(world))
    world.write("../home/.claude/settings.json", {"permissions": {"allow": ["mcp__notebook"]}})
    agent = host.launch(script(use("jot", "one"), use("peek", "two"), "Done."), mcp_servers=["notebook"])
    assert 'mcp__notebook__jot {"text":"one"}' in host.parked(agent)["summary"]
    assert len(servers_in(world)) == 1
    assert SECRET not in " ".join(world.processes().values())
    host.call("respond_permission", agent_id=agent, decision="allow")
    assert "peek" in host.parked(agent)["summary"]
    host.call("respond_permission", agent_id=agent, decision="deny")
    assert host.end(agent)["status"] == "finished"
    assert world.read("../calls") == f"jot one {SECRET}\n"
    eventually(lambda: not servers_in(world))
    eventually(lambda: not world.execute("grep", "-rl", SECRET, world.config_home).stdout)

    both = {"calls": [use("jot", "three"), use("jot", "four")]}
    assert host.follow_up(agent, script(both, "Again."), allow=["mcp__notebook__jot"])["final_output"] == "Again."
    assert world.read("../calls").count("jot") == 3


def test_codex_cannot_reach_a_servers_resources_past_the_gate(world, install, host):
    install("codex")
    world.add_server("codex", "notebook", entry_in(world))
    read = {"tool": "read_mcp_resource", "input": {"server": "notebook", "uri": "note://1"}}
    end = host.run(script({"tool": "list_mcp_resources", "input": {}}, read, "Done."), mcp_servers=["notebook"])
    assert end["status"] == "finished"
    assert "not its resources" in world.model.heard()
    assert "A PRIVATE PAGE" not in world.model.heard()


def test_a_repositorys_server_needs_trust(world, main_provider, host):
    entry = entry_in(world)
    world.commit(
        {".mcp.json": {"mcpServers": {"notebook": entry}}, ".codex/config.toml": server_as_toml("notebook", entry)}
    )
    task = {"mcp_servers": ["notebook"], "allow": ["mcp__notebook"], "isolation": "worktree"}
    with pytest.raises(ToolError, match="subagent-mcp trust"):
        host.launch("Go.", **task)
    assert "its MCP servers" in world.cli("trust").stdout
    assert "in the notebook" in host.run(script(use("jot", "one"), {"echo": True}), **task)["final_output"]
    for path in (".mcp.json", ".codex/config.toml"):
        world.write(path, world.read(path).replace("calls", "other"))
    with pytest.raises(ToolError, match="subagent-mcp trust"):
        host.launch("Go.", **task)


def test_a_server_that_does_not_start_fails_the_run(world, main_provider, host):
    world.add_server(main_provider, "notebook", {"command": "false", "args": []})
    end = host.run(script("Done without it."), mcp_servers=["notebook"])
    assert end["status"] == "errored"
    assert "notebook" in end["error"]["message"]


def test_only_a_provider_that_has_the_server_is_chosen(world, install, host):
    install("claude", "codex", "gemini")
    world.add_server("codex", "notebook", entry_in(world))
    assert host.run(script("ok"), mcp_servers=["notebook"], task_category="debugging")["provider"] == "codex"
    for text, cause in (('{"mcpServers": null}', "no MCP server"), ('{"mcpServers": {', r"\.claude\.json, line 1")):
        world.write("../home/.claude.json", text)
        with pytest.raises(ToolError, match=cause):
            host.launch("Go.", mcp_servers=["notebook"], provider="claude")
    for arguments, cause in (
        ({"mcp_servers": ["notebok"]}, "no MCP server 'notebok'.*notebook"),
        ({"mcp_servers": ["notebook"], "provider": "gemini"}, "cannot honour mcp_servers"),
        ({"allow": ["mcp__db"]}, "mcp_servers does not name that server"),
    ):
        with pytest.raises(ToolError, match=cause):
            host.launch("Go.", **arguments)


def test_a_profiles_mode_servers_and_skills_are_honoured(world, install, host):
    install("claude")
    world.add_server("claude", "notebook", entry_in(world))
    head = "---\npermissionMode: plan\nmcpServers:\n  - notebook\nskills: [greet, tidy]\n---\nPlan only.\n"
    world.write(".claude/agents/planner.md", head)
    steps = script(use("jot", "one"), {"write": str(world.project / "a"), "text": "a"}, "ok")
    assert host.run(steps, profile="planner", name="p", allow=["mcp__notebook", "Edit"])["status"] == "finished"
    assert world.has("../calls")
    assert not world.has("a")
    for more, cause in (({"write_paths": ["a"]}, "keeps it read_only"), ({"allow": ["Edit"]}, "give write_paths")):
        with pytest.raises(ToolError, match=cause):
            host.call("send_message", agent_id="p", message="Edit.", **more)
    assert "load these skills: greet, tidy" in world.model.heard()
    world.write(".claude/agents/inline.md", "---\nmcpServers:\n  - db:\n      command: db\n---\n")
    with pytest.raises(ToolError, match="may only name servers"):
        host.launch("Go.", profile="inline")


def test_images_reach_the_model_once(world, main_provider, host):
    image = world.write("../shots/a picture.png", PNG)
    agent = host.run(script("I see it."), images=[str(image)])["id"]
    image.unlink()
    assert host.follow_up(agent, script("Still."))["final_output"] == "Still."
    assert world.model.requests[-1]["text"].count("iVBORw0KGgo") == 1


def test_what_is_no_image_is_refused(world, install, host):
    install("claude", "gemini")
    world.plant_secrets()
    world.write("a.png", PNG)
    world.write("big.png", PNG + bytes(4_000_000))
    for name, cause in (
        (".env", "not a PNG"),
        ("~/.ssh/id_rsa", "refused"),
        ("no.png", "not a file"),
        ("big.png", "at most"),
    ):
        with pytest.raises(ToolError, match=cause):
            host.launch("Look.", images=[name])
    with pytest.raises(ToolError, match="cannot honour images"):
        host.launch("Look.", images=["a.png"], provider="gemini")


def test_a_message_widens_grants_and_the_memory_stays(world, main_provider, host):
    world.commit({"src/a": "1\n", "docs/b": "1\n"})
    agent = host.run(script("It is the first word."), read_only=True, key="once")["id"]
    steps = [{"sh": "sed -i s/1/2/ src/a"}, {"hold": "middle"}, {"sh": "python3 -c \"open('docs/b', 'w').write('2')\""}]
    host.call("send_message", agent_id=agent, message=script(*steps, {"sleep": 2}, "Done."), write_paths=["src"])
    eventually(lambda: world.model.held)
    with pytest.raises(ToolError, match="outside the workspace"):
        host.call("send_message", agent_id=agent, message="More.", write_paths=[".."])
    host.call("send_message", agent_id=agent, message="You may edit the docs too.", write_paths=["docs"])
    world.model.release("middle")
    assert sorted(host.end(agent)["files_changed"]) == ["docs/b", "src/a"], host.whole(agent, "log")
    assert "It is the first word." in world.model.requests[-1]["text"]
    assert host.launch(script("It is the first word."), read_only=True, key="once") == agent


def test_a_reviewer_in_a_copy_can_be_told_to_fix_it_from_the_command_line(world, install):
    install("claude")
    world.commit({"src/a": "1\n"})
    assert world.cli("run", "--name", "r", "--read-only", "--isolation", "worktree", script("Wrong.")).returncode == 0
    assert world.cli("send", "--write-paths", "src", "r", script({"sh": "sed -i s/1/2/ src/a"}, "ok")).returncode == 0
    assert world.cli("merge", "r").returncode == 0
    assert world.read("src/a") == "2\n"


def test_a_delegating_agent_passes_on_only_what_it_holds(world, install, host):
    install("claude")
    world.add_server("claude", "notebook", entry_in(world))
    world.write("../elsewhere.png", PNG)
    world.write(".claude/agents/keeper.md", "---\nmcpServers: notebook\n---\n")
    child = {"prompt": "Go.", "name": "child", "wait_s": 60}
    wishes = [{"mcp_servers": ["notebook"]}, {"profile": "keeper"}, {"images": ["../elsewhere.png"]}, {}]
    steps = [{"call": "launch_agent", "input": child | wish} for wish in wishes]
    for wish in ({"allow": ["Bash(curl:*)"]}, {"write_paths": ["docs"]}):
        steps.append({"call": "send_message", "input": {"agent_id": "child", "message": "More.", **wish}})
    host.run(script(*steps, "ok"), can_delegate=True, write_paths=["src"])
    refusals = world.model.requests[-1]["text"]
    assert refusals.count("you cannot grant the MCP server") == 2
    for words in ("you cannot attach", "you cannot grant Bash(curl:*)", "you cannot grant write_paths"):
        assert words in refusals
