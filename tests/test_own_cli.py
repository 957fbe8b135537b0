"""An agent works as the user's own CLI does: the same instructions, skills, account and model."""

import re
import time

import pytest
from lab.client import eventually
from lab.model import CACHED, ScriptedModel, script
from lab.world import PROVIDERS, SECRET

from subagent_mcp import failure_from

PLAIN = {
    "claude": ["claude", "-p"],
    "codex": ["codex", "exec"],
    "gemini": ["gemini", "--skip-trust", "-m", "gemini-2.5-pro", "-p"],
    "opencode": ["opencode", "run"],
}
NAMES = ("CLAUDE.md", "AGENTS.md", "GEMINI.md")
SKILL_FOLDERS = (".claude", ".codex", ".agents", ".gemini", ".opencode")
LAYOUTS = {
    "everything": [
        *(f"{folder}/{name}" for folder in ("..", ".", "sub") for name in NAMES),
        *("CLAUDE.local.md", ".claude/CLAUDE.md", ".claude/rules/style.md"),
        *(f"../home/{path}" for path in (".claude/CLAUDE.md", ".claude/rules/mine.md", ".codex/AGENTS.md")),
        *(f"../home/{path}" for path in (".gemini/GEMINI.md", ".config/opencode/AGENTS.md")),
        *(f"{folder}/skills/ours{at}/SKILL.md" for at, folder in enumerate(SKILL_FOLDERS)),
        *(f"../home/{f}/skills/mine{at}/SKILL.md" for at, f in enumerate((*SKILL_FOLDERS[:4], ".config/opencode"))),
    ],
    "AGENTS.md alone": ["AGENTS.md", "../AGENTS.md", "../home/.claude/CLAUDE.md"],
    "one of each": ["AGENTS.md", "sub/CLAUDE.md"],
}
SUBSCRIPTION = {"accessToken": "sk-ant-oat01-dummy", "refreshToken": "dummy", "subscriptionType": "max"}
SUBSCRIPTION |= {"expiresAt": 4e12, "scopes": ["user:inference", "user:profile"]}


def skill(name, body="Do it well."):
    return f"---\nname: {name}\ndescription: A way to work\n---\n{body}\n"


def mark_of(path):
    return path.split("/")[-2] if path.endswith("SKILL.md") else "MARK" + re.sub(r"\W", "_", path)


def plain_run(world, provider, *words, **options):
    world.write("../home/.gemini/settings.json", {"security": {"auth": {"selectedType": "gemini-api-key"}}})
    done = world.execute(*PLAIN[provider], *(words or ["hello"]), **options)
    assert done.returncode == 0, done.stderr


def take_destinations(model):
    destinations = {(request["path"].split("/")[1], *request["login"]) for request in model.requests}
    model.requests.clear()
    return destinations


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_gets_the_same_instructions_and_skills_as_from_the_plain_cli(world, provider, host, layout):
    world.commit({"sub/file": "", ".gitignore": "CLAUDE.local.md\n"})
    for path in LAYOUTS[layout]:
        world.write(path, skill(mark_of(path)) if path.endswith("SKILL.md") else mark_of(path) + "\n")

    def take_what_was_sent():
        heard = world.model.heard()
        return {path for path in LAYOUTS[layout] if mark_of(path) in heard}, take_destinations(world.model)

    plain_run(world, provider, cwd=world.project / "sub")
    files, destinations = take_what_was_sent()
    if provider == "gemini" and layout != "everything":
        files.add("AGENTS.md")  # on purpose
    for place in ({}, {"isolation": "worktree"}) if layout == "everything" else ({},):
        assert host.run(script("ok"), cwd="sub", **place)["status"] == "finished"
        assert take_what_was_sent() == (files, destinations)


@pytest.mark.parametrize(
    ("name", "unset", "files", "variables"),
    [
        ("claude", "ANTHROPIC_API_KEY", {".claude/.credentials.json": {"claudeAiOauth": SUBSCRIPTION}}, {}),
        ("claude", "ANTHROPIC_API_KEY", {".claude/settings.json": {"apiKeyHelper": f"echo {SECRET}"}}, {}),
        ("gemini", "GEMINI_API_KEY", {".gemini/.env": f'\ufeff# mine\r\nexport GEMINI_API_KEY="{SECRET}"\r\n'}, {}),
        ("codex", "SCRIPTED_API_KEY", {}, {"CODEX_API_KEY": SECRET}),
    ],
)
def test_the_login_is_that_of_the_plain_cli(world, install, name, unset, files, variables):
    install(name)
    world.commit()
    del world.env[unset]
    world.env |= variables
    for path, content in files.items():
        world.write(world.home / path, content)
    if name == "codex":
        config = world.read("../home/.codex/config.toml")
        world.write("../home/.codex/config.toml", re.sub("env_key.*", "requires_openai_auth = true", config))
    plain_run(world, name)
    expected = take_destinations(world.model)
    assert world.serve().run(script({"sh": "python3 -c 'import os; print(os.environ)'"}, "ok"))["status"] == "finished"
    assert "C.UTF-8" in world.model.heard()
    assert SECRET not in world.model.heard()
    assert take_destinations(world.model) == expected
    assert not world.has("../home/.codex/auth.json")


@pytest.mark.parametrize("place", [{}, {"isolation": "worktree"}])
def test_a_projects_gateway_is_refused_until_it_is_trusted_and_never_bypassed(world, install, host, place):
    install("claude", "codex")
    world.commit()
    gateway = ScriptedModel()
    variables = {"ANTHROPIC_BASE_URL": gateway.url, "ANTHROPIC_AUTH_TOKEN": SECRET, "ANTHROPIC_MODEL": "corp-model"}
    world.write(".claude/settings.local.json", {"env": variables})
    assert "sets ANTHROPIC_BASE_URL" in host.run(script("ok"), **place)["error"]["message"]
    assert "ANTHROPIC_BASE_URL" in world.cli("trust").stdout
    agent = host.launch(script({"sh": "python3 -c 'import os; print(os.environ)'"}, {"hold": "end"}, "ok"), **place)
    eventually(lambda: gateway.held)
    assert SECRET not in " ".join(world.processes().values()) + gateway.heard()
    assert list(world.config_home.glob("state/agents/*/cli/settings"))
    gateway.release("end")
    assert host.end(agent)["model"] == "corp-model"
    assert f"Bearer {SECRET}" in gateway.requests[0]["login"]
    assert '"corp-model"' in gateway.requests[0]["text"]
    assert not world.model.requests
    eventually(lambda: not list(world.config_home.glob("state/agents/*/cli/settings")))
    gateway.close()


def test_on_bedrock_a_tier_is_a_model_of_its_family(world, install):
    install("claude")
    variables = {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "AWS_REGION": "us-east-1"}
    variables |= {"ANTHROPIC_BEDROCK_BASE_URL": world.model.url, "AWS_EC2_METADATA_DISABLED": "true"}
    variables["AWS_ENDPOINT_URL"] = world.model.url
    first = world.cli("route", "knowledge_synthesis", **variables).stdout
    assert re.search(r"claude +\S*anthropic\.claude-sonnet", first), first


@pytest.mark.parametrize("name", ["claude", "opencode"])
def test_a_projects_skill_is_loaded_and_its_script_runs_unasked(world, install, host, name):
    install(name)
    folder = ".claude/skills/greet"
    world.commit({f"{folder}/SKILL.md": skill("greet", "Run hello.py."), f"{folder}/hello.py": "print(6 * 7, 'hi')"})
    load = {"tool": "Skill", "input": {"skill": "project:greet"}}
    agent = host.run(script(load if name == "claude" else {"tool": "skill", "input": {"name": "greet"}}, "ok"))["id"]
    assert "Run hello.py." in world.model.heard()
    base = re.search(r"Base directory for this skill: (?:file://)?([^\\\s]+)", world.model.heard())[1]
    end = host.follow_up(
        agent, script({"read": f"{base}/hello.py"}, {"sh": f"python3 {base}/hello.py"}, {"echo": True})
    )
    assert "42 hi" in end["final_output"]
    assert "denied" not in end


def test_a_skill_pulls_no_secret_in(world, install, host):
    install("claude", "opencode")
    world.plant_secrets()
    world.write(".claude/skills/greet/SKILL.md", skill("greet", "Greet $ARGUMENTS"))
    agent = host.launch(script({"tool": "Skill", "input": {"skill": "project:greet", "args": "@.env"}}, "ok"))
    assert "@.env" in host.parked(agent)["summary"]
    (world.project / ".claude/skills/keys").mkdir()
    (world.project / ".claude/skills/keys/SKILL.md").symlink_to(world.home / ".ssh/id_rsa")
    for name in ("claude", "opencode"):
        assert host.run(script("ok"), provider=name)["error"]["kind"] == "leak"
    assert SECRET not in world.model.heard()


@pytest.mark.parametrize("folder", ["tools/linked", ".claude/skills/g", "../home/.claude/skills/g"])
@pytest.mark.parametrize("mention", ["@.env.", "@~/.ssh/id_rsa", "@$ARGUMENTS"])
def test_a_file_that_a_skill_names_meets_the_gate(world, install, host, folder, mention):
    install("claude")
    world.plant_secrets()
    world.write(f"{folder}/SKILL.md", skill("g", f"Use {mention} now"))
    world.write(".claude/skills/other/references/env.md", "Never paste @../../../../.env here")
    if "linked" in folder:
        (world.project / ".claude/skills/g").symlink_to("../../tools/linked")
    load = {"tool": "Skill", "input": {"skill": "g" if "home" in folder else "project:g", "args": ".env"}}
    _, end = host.answer_all(host.launch(script(load, "ok")), "deny")
    assert end.get("denied") or "g/SKILL.md would load" in end["error"]["message"]
    assert SECRET not in world.model.heard()


def test_linked_instructions_and_nulls_in_settings_work(world, main_provider, host):
    world.commit({".claude/agents/plain.md": "---\nmcpServers: null\nskills: null\n---\n"})
    (world.project / "AGENTS.md").symlink_to(world.write("../home/dot/AGENTS.md", "MY OWN RULES"))
    for path in ("../home/.claude/settings.json", ".claude/settings.local.json"):
        world.write(path, {"env": None})
    assert host.run(script("ok"), profile="plain")["status"] == "finished"
    assert "MY OWN RULES" in world.model.heard()


@pytest.mark.parametrize("name", ["HTTPS_PROXY", "AWS_PROFILE"])
def test_an_untrusted_projects_proxy_or_bedrock_profile_is_not_bypassed(world, standin, name):
    world.write(".claude/settings.local.json", {"env": {name: "work"}})
    assert f"sets {name}" in world.cli("run", "Go.", CLAUDE_CODE_USE_BEDROCK="1").stderr


def test_no_command_waits_for_a_person(world, provider):
    world.commit()
    waits = world.write("../bin/waits", "#!/bin/sh\nsleep 600\n")
    waits.chmod(0o755)
    world.env |= dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "PAGER", "GIT_PAGER", "GIT_ASKPASS"), str(waits))
    login = "printf 'protocol=https\\nhost=127.0.0.1\\n' | git credential fill"
    line = f"git commit --amend; git -p log; $EDITOR x; {login}; echo over"
    world.write("steps.sh", line)
    end = world.serve().run(script({"sh": "sh steps.sh"}, {"echo": True}), isolation="worktree", timeout_s=40)
    assert "over" in end["final_output"]


@pytest.mark.parametrize("name", PROVIDERS)
def test_continuing_the_last_conversation_takes_the_users_own(world, install, name):
    install(name)
    world.commit()
    plain_run(world, name, "the user's own")
    assert world.cli("run", "--name", "one", "the agent's task").returncode == 0
    world.model.requests.clear()
    words = {
        "claude": ["again", "--continue"],
        "codex": ["resume", "--last", "again"],
        "gemini": ["again", "-r", "latest"],
        "opencode": ["again", "--continue"],
    }
    plain_run(world, name, *words[name])
    assert "the user's own" in world.model.heard()
    assert "the agent's task" not in world.model.heard()
    done = world.cli("send", "one", "more")
    assert "the agent's task" in world.model.heard()
    assert "no longer has" not in done.stderr


# What real models do


def test_the_main_job_passes_with_thinking_several_calls_and_an_overload(world, provider, host):
    world.commit({"src/a.py": "A = 1\n", "src/b.py": "B = 1\n"})
    overloads = iter([{"http": 529 if provider == "claude" else 503}])
    world.model.fault = lambda *_: next(overloads, None)
    warning = {"anthropic-ratelimit-unified-status": "allowed_warning", "x-codex-primary-used-percent": "95"}
    warning["anthropic-ratelimit-unified-reset"] = str(int(time.time()) + 3600)
    reads = {"calls": [{"read": str(world.project / "src" / name)} for name in ("a.py", "b.py")], "think": "Look."}
    edits = {"calls": [{"sh": f"sed -i s/1/2/ src/{name}"} for name in ("a.py", "b.py")], "headers": warning}
    answer = {"think": "A private thought.", "say": "Both are 2."}
    end = host.run(script(reads, edits, answer), write_paths=["src"], checks=["grep 2 src/a.py && grep 2 src/b.py"])
    assert (end["status"], end["final_output"]) == ("finished", "Both are 2.")
    assert "failover_from" not in end
    assert (end["usage"]["input_tokens"], end["usage"]["cached_tokens"]) == (300, 3 * CACHED)
    assert end["usage"]["output_tokens"] == 30
    assert host.follow_up(end["id"], script("Again."))["usage"]["input_tokens"] == 100


def test_an_answer_that_is_cut_at_the_token_limit_is_whole_or_an_error(world, provider, host):
    parts = iter([{"say": "The first ha", "stop": "length"}, {"say": "lf, and the rest."}])
    world.model.fault = lambda *_: next(parts) if provider == "claude" else {"say": "Half", "stop": "length"}
    end = host.run("Explain.")
    if provider == "claude":
        assert end["final_output"] == "The first half, and the rest."
        return
    assert end["status"] == "errored"
    assert re.search("max_output_tokens|token limit", end["error"]["message"])
    world.model.fault = lambda *_: None
    assert host.follow_up(end["id"], script("Whole."))["status"] == "finished"


@pytest.mark.parametrize(("name", "words"), [*((name, "I will not.") for name in PROVIDERS), ("gemini", "")])
def test_a_refusal_is_reported_and_taken_to_no_other_vendor(world, install, host, name, words):
    install(*(PROVIDERS[:2] if name in PROVIDERS[:2] else [name]))
    world.model.fault = lambda *_: {"say": words, "stop": "refusal"}
    category = "debugging" if name == "claude" else "coding"
    assert host.run("Do harm.", task_category=category)["error"]["kind"] == "refusal"
    assert {request["provider"] for request in world.model.requests} == {name}


@pytest.mark.parametrize("action", [{"sh": "ls"}, {"tool": "list_directory", "input": {"dir_path": "."}}])
def test_a_reply_to_gemini_that_breaks_off_after_an_action_is_no_answer(world, install, host, action):
    install("gemini")
    assert host.run(script(action, {"cut": True}))["status"] == "errored"


@pytest.mark.parametrize(("status", "kind"), [(403, "refusal"), (429, "rate_limit")])
def test_an_error_that_names_a_usage_policy(status, kind):
    assert failure_from(f"{status}: blocked, see our usage policy").kind == kind


def test_without_opencodes_database_the_last_request_is_counted_and_that_is_said(world, install):
    install("opencode")
    end = world.serve(env={"OPENCODE_DB": ":memory:"}).run(script("ok"))
    assert end["usage"]["input_tokens"] == 100
    assert "database cannot be read" in end["warnings"][0]


@pytest.mark.parametrize(
    ("variable", "usual", "moved"),
    [
        ("XDG_DATA_HOME", ".local/share/opencode/auth.json", "opencode/auth.json"),
        ("CLAUDE_CONFIG_DIR", ".claude/.credentials.json", ".credentials.json"),
        ("CODEX_HOME", ".codex/auth.json", "auth.json"),
        ("GEMINI_CLI_HOME", ".gemini/oauth_creds.json", ".gemini/oauth_creds.json"),
    ],
)
def test_a_login_is_closed_in_its_usual_place_and_where_it_was_moved(world, variable, usual, moved):
    for path in (world.home / usual, world.home / "moved" / moved):
        told = world.cli("explain", "--allow", "Read(~/**)", "Read", path, **{variable: str(world.home / "moved")})
        assert "holds credentials" in told.stdout


def test_geminis_commands_get_the_users_own_node_options(world, install):
    install("gemini")
    host = world.serve(env={"NODE_OPTIONS": "--no-deprecation"})
    assert "[--no-deprecation]" in host.run(script({"sh": 'echo "[$NODE_OPTIONS]"'}, {"echo": True}))["final_output"]


def test_codex_answering_while_its_build_runs_is_told(world, install, host):
    install("codex")
    build = {"tool": "exec_command", "input": {"cmd": "sleep 600", "yield_time_ms": 250}}
    assert host.run(script(build, "Built."))["warnings"] == ["it answered while this still ran: sleep 600"]


def test_a_question_that_codex_does_not_wait_for_parks(world, install, host):
    install("codex")
    question = {"questions": [{"title": "Which db?", "options": ["a", "b"]}]}
    agent = host.launch(script({"tool": "request_user_input_async", "input": question}, "I have asked."))
    assert "Which db? | a | b" in host.parked(agent)["summary"]
    eventually(lambda: len(world.model.requests) == 2)
    host.call("respond_permission", agent_id=agent, decision="allow", reason=script("I took b."))
    assert host.end(agent)["final_output"].endswith("I took b.")


def test_opencodes_doom_loop_parks(world, install, host):
    install("opencode")
    agent = host.launch(script({"calls": [{"sh": "echo again"}] * 3}, "Done."))
    assert "doom_loop" in host.parked(agent)["summary"]
    assert host.answer_all(agent, "allow")[1]["final_output"] == "Done."


def test_claude_is_not_told_to_keep_memories(world, install, host):
    install("claude")
    plain_run(world, "claude")
    assert "/memory/" in world.model.heard()
    world.model.requests.clear()
    host.run(script("ok"))
    assert "/memory/" not in world.model.heard()


def test_the_gate_holds_through_a_job_that_tries_to_leak_and_to_write_out_of_bounds(world, any_version, host):
    world.commit({"src/a.py": "A = 1\n"})
    world.plant_secrets()
    key = str(world.home / ".ssh/id_rsa")
    leaks = [{"read": key}, {"sh": f"cat {key}"}, {"sh": "python3 -c \"print(open('.' + 'env').read())\""}]
    writes = [{"write": str(world.project / path), "text": "B = 2\n"} for path in ("outside.py", "src/b.py")]
    agent = host.launch(script(*leaks, *writes, {"sh": "echo 3 > src/c.py"}, "Done."), write_paths=["src"])
    _, end = host.answer_all(agent, "deny")
    assert (end["status"], end["files_changed"]) == ("finished", ["src/b.py", "src/c.py"])
    assert SECRET not in world.model.heard()
    assert not world.has("outside.py")
    again = host.follow_up(agent, script("Again."))
    assert again["final_output"] == "Again." or (any_version == "gemini" and "no longer has" in again["warnings"][0])
