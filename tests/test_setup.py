"""setup, uninstall, init and doctor."""

import json

import pytest
from lab.world import CODEX_CONFIG, PROVIDERS

THEIR_HOOK = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo mine"}]}
DESKTOP = ".config/Claude/claude_desktop_config.json"


def configs(world):
    names = (
        ".claude.json",
        ".claude/settings.json",
        ".codex/config.toml",
        ".codex/hooks.json",
        ".gemini/settings.json",
    )
    paths = [*(world.home / name for name in (*names, DESKTOP)), *world.home.glob(".config/opencode/*.json*")]
    return {path: path.read_bytes() for path in paths if path.exists()}


@pytest.fixture
def lived_in(world, install):
    install(*PROVIDERS)
    toml = "# my notes\n" + CODEX_CONFIG.format(url=world.model.url) + '\n[mcp_servers.other] # keep\ncommand = "x"\n'
    (world.home / ".config/opencode/opencode.json").unlink()
    files = {
        ".claude.json": '{"numStartups":3,"mcpServers":{}}',
        ".claude/settings.json": {"hooks": {"PreToolUse": [THEIR_HOOK]}, "permissions": {"allow": ["Bash(ls)"]}},
        ".codex/config.toml": toml,
        ".codex/hooks.json": {"hooks": {"PreToolUse": [THEIR_HOOK]}},
        ".gemini/settings.json": '\ufeff{\r\n\t// theme\r\n\t"ui": {} // last\r\n}\r\n',
        ".config/opencode/opencode.jsonc": '{\n  /* mine */\n  "mcp": {\n    "other": {"enabled": false},\n  },\n}',
        DESKTOP: "{}",
    }
    for name, content in files.items():
        world.write(world.home / name, content)
    return configs(world)


@pytest.mark.parametrize("flags", [(), ("--approve-tools", "--trust-hooks")])
def test_setup_adds_only_its_own_and_uninstall_takes_exactly_that_out(world, lived_in, flags):
    preview = world.cli("setup", "--dry-run", *flags).stdout
    assert "+[mcp_servers.subagent-mcp]" in preview
    assert configs(world) == lived_in
    assert not world.config_home.exists()

    done = world.cli("setup", *flags)
    after = configs(world)
    assert done.returncode == 0
    assert all(b"subagent-mcp" in text for text in after.values())
    assert all(any(mark in text for text in after.values()) for mark in (b"# keep", b"// last", b"/* mine */"))
    granted = (b"mcp__subagent-mcp", b'"approve"', b'"trust": true', b"trusted_hash")
    assert [any(mark in text for text in after.values()) for mark in granted] == [bool(flags)] * 4
    assert ("use /hooks" in done.stdout) != bool(flags)
    assert {path.read_bytes() for path in (world.config_home / "backups").iterdir()} == set(lived_in.values())

    assert world.cli("setup", *flags).stdout.count("nothing to change") == 5
    assert configs(world) == after
    assert world.cli("uninstall").returncode == 0
    assert configs(world) == lived_in


def test_uninstall_removes_the_files_that_setup_made_but_keeps_later_changes(world, install):
    install("claude", "codex", "gemini")
    (world.home / ".codex/config.toml").unlink()
    world.cli("setup", "--approve-tools", "--trust-hooks")
    servers = world.home / ".claude.json"
    world.write(servers, json.loads(servers.read_text()) | {"theme": "dark"})
    world.cli("uninstall")
    assert {path: json.loads(text) for path, text in configs(world).items()} == {servers: {"theme": "dark"}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".claude.json", '{"projects": {"a'),
        (".claude/settings.json", '{"hooks": [{"matcher": "x"}]}'),
        (".codex/config.toml", "[oops\n"),
        (".codex/config.toml", 'model = "x"\n\nmcp_servers = { a = { command = "x" } }\n'),
    ],
)
def test_a_file_that_does_not_parse_is_refused_and_left(world, both, name, text):
    path = world.write(world.home / name, text)
    done = world.cli("setup")
    assert done.returncode == 1
    assert str(path) in done.stderr
    assert path.read_text() == text


def test_a_codex_config_that_refers_to_other_files(world, install):
    install("codex")
    world.write(world.home / "prompts/base.txt", "Be brief.")
    world.write(world.home / ".codex/config.toml", 'model_instructions_file = "../prompts/base.txt"\n')
    assert world.cli("setup").returncode == 0


def test_uninstall_finds_our_entries_after_the_hosts_have_changed(world, install):
    install("codex", "opencode")
    world.cli("setup")
    (world.bin / "codex").unlink()
    world.write(world.home / ".config/opencode/opencode.jsonc", "{}")
    assert "delete [mcp_servers.subagent-mcp]" in world.cli("uninstall").stdout
    assert [path.name for path, text in configs(world).items() if b"subagent-mcp" in text] == ["config.toml"]


def test_a_linked_config_stays_a_link_with_its_mode(world, install):
    install("claude")
    real = world.write(world.home / "dotfiles/claude.json", "{}\n")
    real.chmod(0o640)
    (world.home / ".claude.json").symlink_to(real)
    world.cli("setup")
    assert (world.home / ".claude.json").is_symlink()
    assert "subagent-mcp" in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o640


def test_the_npm_package_is_replaced_and_its_files_carried_over(world, both):
    dist = world.root / "node modules/@heretyc/subagent-mcp/dist"
    world.write(dist / "index.js", "")
    world.write(dist / "global-subagent-mcp-config.jsonc", '// mine\n{"globalConcurrentSubagents": 33}')
    world.write(dist / "advanced-ruleset.py", "# my rules")
    old = {"mcpServers": {"subagent-mcp": {"command": "node", "args": [f"{dist}/index.js"]}}}
    world.write(world.home / ".claude.json", old | {"projects": {str(world.project): old}})
    world.cli("ruleset", "init")
    old_hook = {"type": "command", "command": f'node "{dist}/hooks/orchestration-claude-pretool.js"'}
    world.write(
        world.home / ".claude/settings.json", {"hooks": {"PreToolUse": [{"hooks": [old_hook, *THEIR_HOOK["hooks"]]}]}}
    )
    with (world.home / ".codex/config.toml").open("a") as config:
        config.write(
            f'[mcp_servers.subagent-mcp]\ncommand = "node"\nargs = ["{dist}/index.js"]\ntool_timeout_sec = 60\n'
        )
    assert world.cli("setup").returncode == 0
    everything = b"".join(configs(world).values())
    assert b"heretyc" not in everything
    assert b"echo mine" in everything
    assert b"tool_timeout_sec = 86460" in everything
    assert (world.config_home / "advanced-ruleset.py").read_text() == "# my rules"
    assert json.loads(world.cli("config", "--json").stdout)["globalConcurrentSubagents"]["value"] == 33


@pytest.mark.parametrize(
    "text",
    [
        "# Title\n\nBody\n",
        "\ufeff# Title\r\nBody",
        "No heading\n",
        "```\n# comment\n```\n",
        "~~~\n# a\n~~~\n<!--\n# b\n-->\n",
        "# Only\n",
        "# Cut",
    ],
)
def test_init_adds_one_short_block_and_keeps_every_other_byte(world, text):
    world.write("CLAUDE.md", text)
    assert world.cli("init").stdout.split()[::2] == ["created:", "added:", "created:"]
    assert 0 < len(world.read("CLAUDE.md")) - len(text) < 1500
    assert world.read("CLAUDE.md").startswith("<!-- subagent-mcp") or "# Title" in text or "# Only" in text
    assert world.cli("init", "--cursor").stdout.split()[::2] == ["ok:", "ok:", "ok:", "created:"]
    world.cli("init", "--remove")
    assert world.read("CLAUDE.md") == text
    assert not world.has("AGENTS.md")
    assert not list(world.project.rglob("*.mdc"))


def test_init_replaces_the_predecessors_blocks(world):
    old = "<!-- subagent-mcp:managed:begin schema=4 -->\nOLD\n<!-- subagent-mcp:managed:end -->"
    world.write("AGENTS.md", f"before\n{old}\nmiddle\n{old.replace('managed:', '')}\nafter\n")
    assert world.cli("init", "--files", "AGENTS.md").stdout.startswith("updated")
    text = world.read("AGENTS.md")
    assert "OLD" not in text
    assert text.startswith("before\n<!--")
    assert text.endswith("-->\nmiddle\nafter\n")


def test_init_refuses_what_it_cannot_do_safely(world):
    world.write("AGENTS.md", "x\n<!-- subagent-mcp:managed:begin schema=4 -->\nmy own text\n")
    assert "line 2: this marker has no partner" in world.cli("init").stderr
    assert not world.has("CLAUDE.md")
    assert "outside" in world.cli("init", "--files", "../x.md").stderr
    world.write("LOCKED.md", "x").chmod(0o444)
    assert "--force" in world.cli("init", "--files", "LOCKED.md").stderr


def failures(world, **env):
    done = world.cli("doctor", "--json", **env)
    found = {row["subject"]: row["detail"] for row in json.loads(done.stdout) if row["level"] == "FAIL"}
    assert done.returncode == bool(found)
    return found


def test_doctor_finds_each_fault_and_says_how_to_mend_it(world, install):
    assert "npm install -g" in failures(world)["claude"]
    install("claude", "codex")
    assert "subagent-mcp setup" in failures(world)["claude as host"]
    assert "codex hooks" not in failures(world)
    world.cli("setup")
    assert not failures(world)
    assert "claude auth login" in failures(world, ANTHROPIC_API_KEY="")["claude"]

    world.configure(maxWriter=1)
    servers = world.home / ".claude.json"
    servers.write_text(servers.read_text().replace("start.py", "moved.py"))
    found = failures(world)
    assert "did you mean 'maxWriters'" in found["config"]
    assert "stale" in found["claude as host"]
    assert "moved.py" in servers.read_text()


def test_a_cli_too_old_to_be_gated_is_found_and_never_run(world, standin):
    assert "too old to be gated; upgrade" in failures(world, STANDIN_OLD="1")["claude"]
    assert world.serve(env={"STANDIN_OLD": "1"}).run("x")["error"]["kind"] == "too_old"


def test_a_read_only_linked_file_is_named_and_the_other_hosts_are_done(world, install):
    install("claude", "gemini")
    managed = world.write("../dotfiles/settings.json", {})
    managed.chmod(0o444)
    (world.home / ".claude").mkdir()
    (world.home / ".claude/settings.json").symlink_to(managed)
    done = world.cli("setup", GEMINI_CLI_HOME=str(world.root / "elsewhere"))
    assert done.returncode == 1
    assert "settings.json is read-only" in done.stderr
    assert not configs(world).keys() - {world.home / ".claude/settings.json"}
    assert "subagent-mcp" in world.read("../elsewhere/.gemini/settings.json")


def test_doctor_passes_after_a_default_setup_and_names_the_step_that_is_left(world, both):
    world.cli("setup")
    done = world.cli("doctor")
    assert done.returncode == 0
    assert "--trust-hooks" in done.stdout


def test_a_desktop_apps_thin_path_comes_after_the_one_that_setup_saw(world, standin):
    world.write("../bin/uname", "#!/bin/sh\necho my own\n").chmod(0o755)
    world.cli("setup")
    assert world.cli("run", "--checks", "uname | grep 'my own'", "Go.", PATH="/usr/bin:/bin").returncode == 0
