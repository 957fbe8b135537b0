"""Routes, failover, the ruleset, profiles and statistics."""

import json
import re
import time

import pytest
from lab.client import ToolError, eventually
from lab.model import script
from lab.world import REPOSITORY

import subagent_mcp as product

PREDECESSOR_SCRIPT = """\
import json, sys
if len(sys.argv) == 1:
    print(json.dumps({"ready": True, "load-rules": True}))
else:
    request = json.load(sys.stdin)
    candidates, context = request["candidates"], request["context"]
    BODY
"""


def asked(world):
    """The model and the effort in the last request."""
    body = json.loads(world.model.requests[-1]["text"])
    return body["model"], (body.get("output_config") or body.get("reasoning") or {}).get("effort")


def rule(world, body):
    world.write(world.config_home / "advanced-ruleset.py", PREDECESSOR_SCRIPT.replace("BODY", body))


def test_every_category_asks_the_only_cli_for_a_model_and_effort_that_it_lists(world, main_provider, host):
    chosen = {}
    for category in product.CATEGORIES:
        end = host.run(script("ok"), task_category=category)
        chosen[category] = model, effort = asked(world)
        listed = json.loads((world.config_home / f"state/models/{main_provider}.json").read_text())["models"]
        assert model == end["model"]
        assert effort in next(row[2] for row in listed if row[0] == model)
    assert len(chosen) == 15
    assert re.search("haiku|luna", chosen["mechanical"][0])
    assert re.search("opus|astra", chosen["security_review"][0])


def test_a_signed_out_cli_is_passed_over(world, both):
    del world.env["ANTHROPIC_API_KEY"]
    host = world.serve()
    first, second = (host.run(script("ok"), task_category="debugging") for _ in range(2))
    assert first["provider"] == second["provider"] == "codex"
    assert first["failover_from"][0]["kind"] == "auth"
    assert "failover_from" not in second
    assert re.search(r"claude .* not signed in", world.cli("route", "debugging").stdout)


def test_the_spare_providers_serve_only_when_nothing_else_is_signed_in(world, install):
    install("claude", "gemini")
    assert world.serve(env={"ANTHROPIC_API_KEY": ""}).run(script("ok"))["provider"] == "gemini"
    world.model.failing["claude"] = 429
    assert world.serve().run(script("ok"))["error"]["kind"] == "rate_limit"


def test_a_warm_launch_starts_one_process_and_names_its_model_at_once(world, standin):
    text = (world.bin / "claude").read_text()
    world.write(
        world.bin / "claude",
        text.replace("import standin", f"open('{world.root}/starts', 'a').write('.')\nimport standin"),
    )
    world.cli("ruleset", "init")
    assert world.serve().run(script("cold"))["model"] == "standin-sonnet"
    host = world.serve()
    reply = host.call("launch_agent", prompt=script("warm"))
    host.end(reply["agent_id"])
    assert reply["model"] == "standin-sonnet"
    assert world.read("../starts") == ".."


@pytest.mark.parametrize(
    ("limited", "other", "category"), [("claude", "codex", "debugging"), ("codex", "claude", "coding")]
)
def test_a_rate_limit_fails_over_and_every_server_remembers_it(world, both, host, limited, other, category):
    world.model.failing[limited] = 429
    agent = host.launch(script("ok"), task_category=category)
    end = host.end(agent)
    assert (end["id"], end["status"], end["provider"]) == (agent, "finished", other)
    assert [(tried["provider"], tried["kind"]) for tried in end["failover_from"]] == [(limited, "rate_limit")]

    world.model.requests.clear()
    assert "failover_from" not in world.serve().run(script("ok"), task_category=category)
    assert not world.model.heard(limited)
    assert re.search(rf"{limited} .* rate-limited until", world.cli("route", category).stdout)

    del world.model.failing[limited]
    world.write(world.config_home / f"state/limits/{limited}.json", {"version": 1, "until": time.time() - 1})
    assert host.run(script("ok"), task_category=category)["provider"] == limited


def test_the_reset_time_that_a_provider_gives_is_kept(world, standin, host):
    reset = int(time.time()) + 5000
    event = {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": reset}}
    failure = {"type": "result", "subtype": "success", "is_error": True, "result": "usage limit"}
    host.run(script({"emit": event}, {"emit": failure}))
    assert json.loads((world.config_home / "state/limits/claude.json").read_text())["until"] == reset


def test_an_agent_that_changed_something_is_not_started_elsewhere(world, both, host):
    end = host.run(script({"sh": "touch a"}, {"http": 429}), allow=["Edit"])
    assert (end["provider"], end["error"]["kind"], end["files_changed"]) == ("claude", "rate_limit", ["a"])
    assert not world.model.heard("codex")
    assert host.follow_up(end["id"], script("carried on"))["final_output"] == "carried on"


def test_a_named_provider_is_never_left(world, both, host):
    assert host.run(script({"http": 429}), provider="codex")["provider"] == "codex"
    assert not world.model.heard("claude")


def test_when_all_fail_one_short_error_gives_each_reason(world, both, host):
    world.model.failing.update(claude=401, codex=429)
    message = host.run(script("ok"))["error"]["message"]
    assert re.fullmatch(r"claude: .*401.*; codex: .*429.*", message)
    assert len(message) < 400


def test_deadlock_takes_the_strongest_models_for_three_launches(world, install, host):
    install("claude")
    models = [host.run(script("ok"), deadlock=n == 0)["model"] for n in range(4)]
    assert ["fable" in model for model in models] == [True, True, True, False]


def test_model_and_effort_need_the_override_window(world, both, host):
    choice = {"provider": "codex", "model": "gpt-5.5", "effort": "max"}
    with pytest.raises(ToolError, match="model-selection-mode"):
        host.launch("x", **choice)
    opened = host.call("model-selection-mode", mode="user-approved-overrides")["window_remaining_ms"]
    assert world.serve().call("model-selection-mode", mode="user-approved-overrides")["window_remaining_ms"] < opened
    host.run(script("ok"), **choice)
    assert asked(world) == ("gpt-5.5", "xhigh")
    assert host.call("model-selection-mode", mode="smart") == {"model_selection_mode": "smart"}
    world.cli("run", "--provider", "claude", "--model", "opus-4-8", "--effort", "low", script("ok"))
    assert "opus" in asked(world)[0]
    assert asked(world)[1] == "low"


def test_the_routing_key_overrides_rows(world, both, host):
    world.configure(routing={"cost": {"coding": [{"provider": "claude", "tier": "small", "effort": "high"}]}})
    host.run(script("ok"), task_category="coding")
    assert "haiku" in asked(world)[0]
    assert asked(world)[1] == "high"


def test_ruleset_init_writes_the_starter_and_never_overwrites(world):
    path = world.config_home / "advanced-ruleset.py"
    assert world.cli("ruleset", "init").stdout.startswith("created")
    assert path.read_text() == (REPOSITORY / "ruleset/advanced-ruleset.py").read_text()
    path.write_text("mine")
    assert world.cli("ruleset", "init").stdout.startswith("kept")
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("body", "model", "effort"),
    [
        ('print(json.dumps([c for c in candidates if c["model"] == "gpt-5.5"]))', "-sol", "medium"),
        ('print(json.dumps(sorted(candidates, key=lambda c: c["model"] != "opus-4-8")))', "opus", "medium"),
        ('print(json.dumps([{"provider": "claude", "model": "haiku", "effort": "none"}]))', "haiku", "low"),
        ('print(json.dumps([{"provider": "codex", "model": "gpt-5.5", "effort": "high"}]))', "gpt-5.5", "high"),
        ('print(json.dumps([{"provider": "codex", "model": "gpt-5.6", "effort": "high"}]))', "gpt-5.6-sol", "high"),
    ],
)
def test_a_script_for_the_predecessor_reorders_and_replaces(world, both, host, body, model, effort):
    rule(world, body)
    host.run(script("ok"))
    assert model in asked(world)[0]
    assert asked(world)[1] == effort


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("print([])", "vetoed"),
        ("1 / 0", "ZeroDivisionError"),
        ("print('hello')", "invalid JSON"),
        ('print(json.dumps([{"provider": "claude"}]))', "model is required"),
        ('print(json.dumps([{"provider": "claude", "model": "sonet", "effort": "high"}]))', "did you mean 'sonnet'"),
    ],
)
def test_a_veto_or_a_fault_in_the_ruleset_refuses_the_launch(world, standin, host, body, cause):
    rule(world, body)
    with pytest.raises(ToolError, match=cause):
        host.launch("x")
    assert host.call("list_agents")["agents"] == []


def test_a_hanging_ruleset_is_ended_and_delays_no_other_call(world, standin):
    world.limit(RULESET_TIMEOUT_S=3)
    rule(world, "open('hanging', 'w').close(); import time; time.sleep(999)")
    host = world.serve()
    launch = host.begin_call("launch_agent", prompt="x")
    eventually(lambda: world.has("hanging"))
    assert host.call("list_agents")["agents"] == []
    assert not host.has_reply(launch)
    with pytest.raises(ToolError, match="no answer in 3 s"):
        host.result(launch)
    assert list(world.processes()) == [host.process.pid]


def use_example(world, name):
    world.write(world.config_home / "advanced-ruleset.py", (REPOSITORY / "ruleset" / name).read_text())


def test_the_example_that_keeps_a_folder_with_one_provider(world, both, host):
    use_example(world, "one_provider_per_folder.py")
    client = world.write(world.home / "clients/acme/README.md", "").parent
    assert host.run(script("ok"), task_category="coding", cwd=str(client))["provider"] == "claude"
    assert host.run(script("ok"), task_category="coding")["provider"] == "codex"
    with pytest.raises(ToolError, match="vetoed"):
        host.launch("x", provider="codex", cwd=str(client))


def test_the_example_that_caps_spending(world, both, host):
    use_example(world, "thrifty.py")
    host.run(script("ok"), task_category="architecture", deadlock=True)
    assert "sonnet" in asked(world)[0]
    assert asked(world)[1] == "medium"
    host.run(script("ok"), task_category="security_review")
    assert "fable" in asked(world)[0]


PROFILES = [
    "---\nname: reviewer\ndescription: Use: often\ntools: Read, Grep, Glob\nmodel: haiku\n---\n\nBe MEDLAR.\n",
    '\ufeff---\r\nname: "reviewer"\r\ndescription: |\r\n  Long\r\n  model: opus\r\ntools:\r\n  - Read\r\n  - "Grep"\r\n'
    "model: haiku # cheap\r\ncolor: red\r\n---\r\nBe MEDLAR.",
    "---\nname: reviewer\ntools: [Read, Grep]\nmodel: 'haiku'\n---\nBe MEDLAR.\n---\nmore",
]


@pytest.mark.parametrize("text", PROFILES, ids=["plain", "windows", "flow"])
def test_a_profiles_prompt_tools_and_model_apply(world, main_provider, host, text):
    world.write(".claude/agents/team/code-review.md", text)
    world.write("a.txt", "PLUM\n")
    steps = script({"read": "a.txt"}, {"write": "b", "text": "x"}, {"sh": "touch c"}, "done")
    end = host.run(steps, profile="reviewer", allow=["Edit", "Bash"])
    assert re.search("haiku|luna", end["model"])
    assert not world.has("b")
    assert not world.has("c")
    assert "Be MEDLAR" in world.model.heard()
    assert "PLUM" in world.model.heard()


@pytest.mark.parametrize(
    "head",
    ['tools: ["*"]', 'tools:\n  - "*"', "tools: All tools", "tools: null\nmodel: default", "disallowedTools: Write"],
)
def test_a_profile_that_withholds_no_edit(world, standin, host, head):
    world.write(".claude/agents/0-broken.md", b"---\nall \xff")
    world.write(".claude/agents/all.md", f"---\n{head}\n---\nWork.")
    world.write("a", "1")
    assert host.run(script({"sh": "echo 2 > a"}, "ok"), profile="all", allow=["Edit"])["files_changed"] == ["a"]


def test_an_unknown_profile_is_named(world, standin, host):
    world.write(world.home / ".claude/agents/reviewer.md", "Review.")
    with pytest.raises(ToolError, match="did you mean 'reviewer'"):
        host.launch("x", profile="reveiwer")
    world.write(world.home / ".claude/agents/reviewer.md", "---\nmodel: sonet\n---\n")
    with pytest.raises(ToolError, match="did you mean 'sonnet'"):
        host.launch("x", profile="reviewer")


def test_ratings_and_checks_feed_the_statistics(world, standin, host):
    good = host.run(script("ok"), task_category="coding", checks=["true"])["id"]
    host.run(script("ok"), task_category="coding", checks=["false"], repairs=0)
    for score in (0.1, 0.9):
        host.call("rate_agent", agent_id=good, score=score)
    host.close()
    [row] = json.loads(world.cli("stats", "--json").stdout)
    assert (row["category"], row["model"], row["runs"], row["finished"]) == ("coding", "standin-sonnet", 2, 1)
    assert (row["checks_passed"], row["checks_failed"], row["rating"], row["input_tokens"]) == (1, 1, 0.9, 200)
    assert "50%" in world.cli("stats").stdout
