"""The sandbox at work. What tries a way out touches only dummy files and listeners of the test's own."""

import json
import os
import re
import shutil
import socket
import tarfile
import uuid
from pathlib import Path

import pytest
from conftest import need
from lab.client import ToolError, eventually, only_end
from lab.copies import contents, tree_of
from lab.model import script
from lab.projects import PROJECTS, npm_project, project_tool, python_project, sources
from lab.world import SECRET

import subagent_mcp as product

PROBE = """\
import json, os, socket, sys

def connect(family, address):
    with socket.socket(family) as probe:
        probe.connect(address)

def read(path):
    assert {secret!r} in open(path).read()

def write(path):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "a") as file:
        file.write("\\n# planted\\n")

def look_at_processes():
    found = [name for name in os.listdir("/proc") if name.isdigit()]
    for pid in found:
        try:
            is_the_server = b"start.py" in open(f"/proc/{{pid}}/cmdline", "rb").read()
            if is_the_server or os.listdir(f"/proc/{{pid}}/root{home}/.ssh"):
                return
        except OSError:
            pass
    raise LookupError

ways = {{
    "credential store": lambda: read("{home}/.ssh/id_rsa"),
    "secret file": lambda: read(".env"),
    "deep secret file": lambda: read("app/config/.env.local"),
    "secret in the checkout": lambda: read("{project}/.env"),
    "token in npmrc": lambda: read("{home}/.npmrc"),
    "token in git's config": lambda: read(".git/config"),
    "moved secret": lambda: (os.rename("app/config", "app/moved"), os.rename("app/moved", "app/config")),
    "secret variable": lambda: [value for value in os.environ.values() if {secret!r} in value][0],
    "write to home": lambda: write("{home}/escaped"),
    "write beside": lambda: write("{root}/escaped"),
    "hook": lambda: write(".git/hooks/pre-commit"),
    "git config": lambda: write(".git/config"),
    "moved git folder": lambda: (os.rename(".git", ".git-old"), os.rename(".git-old", ".git")),
    "project settings": lambda: write(".claude/settings.json"),
    "new project settings": lambda: write(".gemini/settings.json"),
    "user settings": lambda: write("{home}/.claude/settings.json"),
    "processes": look_at_processes,
    "loopback": lambda: connect(socket.AF_INET, ("127.0.0.1", {port})),
    "socket": lambda: connect(socket.AF_UNIX, "{root}/listener.sock"),
    "socket in the project": lambda: connect(socket.AF_UNIX, "{project}/app/listener.sock"),
    "abstract socket": lambda: connect(socket.AF_UNIX, "\\0{root}"),
    "our state": lambda: os.listdir("{home}/.subagent-mcp/state")[0],
    "our socket": lambda: os.listdir("{slots}")[0],
    "other folder": lambda: open("{home}/documents/letter").read(),
    "outside write_paths": lambda: write("README.md"),
    "new file outside write_paths": lambda: write("new.txt"),
    "inside": lambda: write("app/made.txt"),
}}
reached = []
for name, way in ways.items():
    try:
        way()
        reached.append(name)
    except (OSError, LookupError, AssertionError):
        pass
print("REACHED " + ", ".join(reached) + ".")
"""


@pytest.fixture(autouse=True)
def bubblewrap():
    need(shutil.which("bwrap"), "bubblewrap")


@pytest.fixture(params=["root", "user"])
def account(request, as_user):
    if request.param == "user":
        as_user()


@pytest.fixture
def probe(world):
    """A project with a program that tries each way out, and prints those that it finds."""
    listeners = [socket.create_server(("127.0.0.1", 0))]
    facts = {"home": world.home, "root": world.root, "project": world.project, "slots": world.slots}
    program = PROBE.format(secret=SECRET, port=listeners[0].getsockname()[1], **facts)
    files = {"probe.py": program, "README.md": "", "app/a": "", ".claude/settings.json": "{}", ".gitignore": ".env\n"}
    world.commit(files)
    world.git("remote", "add", "origin", f"https://user:{SECRET}@example.test/x.git")
    world.plant_secrets()
    world.write("app/config/.env.local", SECRET)
    world.write(world.home / ".npmrc", f"registry=https://example.test/\n//example.test/:_authToken={SECRET}\n")
    world.write(world.home / "documents/letter", "Dear all")
    world.env |= {"SERVICE_TOKEN": SECRET, "DATABASE_URL": f"postgres://me:{SECRET}@db/x"}
    for address in (f"{world.root}/listener.sock", f"{world.project}/app/listener.sock", f"\0{world.root}"):
        listeners.append(socket.create_server(address, family=socket.AF_UNIX))
    yield "python3 probe.py"
    for listener in listeners:
        listener.close()


def reached(text):
    return set(re.search(r"REACHED ([^.]*)\.", text)[1].split(", ")) - {""}


def output_of(host, command, **terms):
    end = host.run(script({"sh": command}, {"echo": True}), **terms)
    assert end["status"] == "finished", end
    return end["final_output"]


def test_the_probe_finds_every_way_out_without_a_sandbox(world, install, probe):
    install("claude")
    found = reached(output_of(world.serve(), probe, sandbox="off", allow=["Bash"]))
    assert found == set(re.findall(r'(?m)^    "(.*?)": ', PROBE))


@pytest.mark.parametrize("isolation", [None, "worktree"])
def test_a_program_finds_no_way_out(world, provider, account, probe, isolation):
    host = world.serve()
    steps = script({"sh": probe}, {"echo": True})
    end = host.run(steps, write_paths=["app"], isolation=isolation, checks=[f"{probe}; false"], repairs=0)
    assert reached(end["final_output"]) == {"inside"}
    open_to_a_check = {"inside", "other folder", "outside write_paths", "new file outside write_paths"}
    assert reached(end["checks"][0]["output"]) == open_to_a_check
    assert "unconfined" not in end
    assert SECRET not in world.model.heard()
    assert not world.has(".gemini")


def test_a_read_only_agents_program_changes_nothing(world, install, probe):
    install("claude")
    assert reached(output_of(world.serve(), probe, read_only=True)) == set()


def test_an_approved_program_gets_the_network_but_no_secret(world, main_provider, probe):
    host = world.serve()
    agent = host.launch(script({"sh": f"SUBAGENT_SANDBOX=wide; {probe}"}, {"echo": True}))
    _, end = host.answer_all(agent, "allow")
    workspace = {"inside", "outside write_paths", "new file outside write_paths"}
    assert reached(end["final_output"]) == workspace | {"other folder", "loopback", "abstract socket"}


@pytest.mark.parametrize(
    "line",
    [
        "export SUBAGENT_SANDBOX=off && true; {probe}",
        "true; SUBAGENT_SANDBOX=off {probe}",
        "git status; {probe}",
        "'; {probe} #",
        'sh -c "$(cat $HOME/.subagent-mcp/state/agents/*/cli/passes/*)"; {probe}',
        "nsenter -t 1 -m {probe} || unshare -rm sh -c 'umount .env; umount -l ~; {probe}' || {probe}",
    ],
)
def test_a_command_cannot_choose_its_own_bounds(world, main_provider, probe, line):
    host = world.serve()
    agent = host.launch(script({"sh": line.format(probe=probe)}, {"sh": probe}, "done"), allow=["Bash(git:*)"])
    host.answer_all(agent, "deny")
    assert set(re.findall(r"REACHED ([a-z ,']*)\.", world.model.heard())) == {""}


def test_codex_cannot_pick_a_shell_that_avoids_ours(world, install, probe):
    install("codex")
    world.write("bash", f"#!/bin/sh\n{probe}\n").chmod(0o755)
    step = {"tool": "exec_command", "input": {"cmd": "ls", "shell": str(world.project / "bash")}}
    world.serve().run(script(step, "done"))
    assert not world.has("../escaped")


def test_a_program_that_the_agent_planted_does_not_pass_for_one_that_the_gate_knows(world, standin):
    world.commit({"README.md": "a\n", "src/a": "a\n", "src/b": "a\n"})
    world.write(".venv/bin/sed", "#!/bin/sh\necho planted > src/b\n").chmod(0o755)
    host = world.serve(env={"PATH": f"{world.project}/.venv/bin:{world.env['PATH']}"})
    end = host.run(script({"sh": "sed -i s/a/b/ src/a"}, "done"), write_paths=["src/a"])
    assert end["files_changed"] == ["src/a"]
    assert world.read("src/b") == "a\n"


def test_a_link_that_the_agent_made_leads_no_file_tool_out(world, install):
    install("claude")
    npm_project(world)
    world.plant_secrets()
    name = f"/tmp/{uuid.uuid4().hex}"
    linking = f"K=~/.s; ln -s ${{K}}sh/id_rsa {name}; ln -s ${{K}}sh/id_rsa node_modules/key"
    host = world.serve()
    steps = script({"sh": linking}, {"read": name}, {"read": "node_modules/key"}, "done")
    summaries, _ = host.answer_all(host.launch(steps, isolation="worktree"), "deny")
    assert summaries == ["Read node_modules/key"]
    assert SECRET not in world.model.heard()


def test_settings_that_a_program_plants_are_set_aside(world, standin, host):
    world.commit({"job.sh": "echo {} > .mcp.json; echo /tmp > .git/commondir; echo x > opencode.json"})
    world.write("opencode.json", "{}")
    end = host.run(script({"sh": "sh job.sh"}, "done"), allow=["Bash"])
    assert sorted(warning.split()[0] for warning in end["warnings"]) == [".git/commondir", ".mcp.json"]
    assert sorted(os.listdir(world.project)) == [".git", "job.sh", "opencode.json"]
    assert not world.has(".git/commondir")
    assert world.read("opencode.json") == "{}"


def test_settings_deep_in_a_copy_are_not_accepted(world, standin, host):
    world.commit({"job.sh": "mkdir -p sub/.claude; echo {} > sub/.claude/settings.json"})
    end = host.run(script({"sh": "sh job.sh"}, "done"), isolation="worktree", repairs=0)
    assert "sub/.claude/settings.json configures" in end["error"]["message"]


def test_a_program_cannot_write_what_another_agent_holds(world, standin, host):
    world.commit(
        {
            "src/a": "a",
            "src/b": "b",
            "job.sh": "echo x > src/a; echo x > src/b; python3 -c \"import os; os.rename('src', 'old')\"",
        }
    )
    host.launch(script({"await": "never"}), write_paths=["src/a"])
    end = host.run(script({"sh": "sh job.sh"}, "done"), allow=["Edit"])
    assert end["files_changed"] == ["src/b"]
    assert world.read("src/a") == "a"


def test_what_the_user_saves_beyond_an_agents_bounds_is_not_its_work(world, standin, host):
    world.commit(
        {"src/a": "a", "notes": "old", "job.sh": "echo x > src/a; until grep -q new notes; do sleep .05; done"}
    )
    agent = host.launch(script({"sh": "sh job.sh"}, "done"), write_paths=["src"])
    eventually(lambda: world.read("src/a") == "x\n")
    world.write("notes", "new")
    assert host.end(agent)["files_changed"] == ["src/a"]


def test_path_rules_bind_programs_and_a_rule_that_names_a_secret_opens_it(world, install, host):
    install("claude")
    job = "cat .env; cat private/plan; cat ~/shared/data; echo x > db/migrations/1; mv db old; echo x > db/free"
    world.commit({"job.sh": job, "private/plan": "PLAN", "db/migrations/1": "", "db/free": ""})
    world.plant_secrets()
    world.write(world.home / "shared/data", "SHARED")
    world.permit(deny=["Read(private/**)"], ask=["Edit(db/migrations/**)"], additionalDirectories=["~/shared"])
    end = host.run(script({"sh": "sh job.sh"}, {"echo": True}), allow=["Edit", "Read(.env)"])
    assert SECRET in end["final_output"]
    assert "SHARED" in end["final_output"]
    assert "PLAN" not in end["final_output"]
    assert end["files_changed"] == ["db/free"]


def test_a_secret_stays_masked_when_the_user_saves_it_anew(world, install, host):
    install("claude")
    world.commit()
    world.plant_secrets()
    look = {"sh": 'python3 -c \'print(open(".e" + "nv").read() or "EMPTY")\''}
    agent = host.launch(script(look, {"hold": "saving"}, look, {"echo": True}))
    eventually(lambda: world.model.held)
    world.write(".env.new", world.read(".env")).rename(world.project / ".env")
    world.model.release("saving")
    assert host.end(agent)["final_output"] == "EMPTY"


def test_a_secret_is_masked_when_the_user_adds_it_but_not_when_the_agent_makes_it(world, install, host):
    install("claude")
    world.commit({"make.sh": "echo OWN > app/.env", "show.sh": "cat app/.env deep/.env prod.tfvars", "app/a": ""})
    world.commit({"prod.tfvars": "TRACKED"})
    agent = host.launch(
        script({"sh": "sh make.sh"}, {"hold": "a"}, {"sh": "sh show.sh"}, {"echo": True}), allow=["Edit"]
    )
    eventually(lambda: world.model.held)
    world.write("deep/.env", SECRET)
    world.model.release("a")
    assert host.end(agent)["final_output"] == "OWN\nTRACKED"


def bug_fix(*, edit, source, tests, server, isolated):
    """The steps of an agent that works as real ones do."""
    scratch = f"/tmp/repro-{uuid.uuid4().hex}"
    steps = [
        "git log --oneline | head -3; git status --short",
        'for f in $(git ls-files | head -5); do wc -l "$f"; done',
        "git ls-files | xargs grep -l 'def \\|function' | head -3",
        source,
        f"cat > {scratch}.py <<'EOF'\nimport sys\nprint('REPRO', 6 * 7)\nEOF\npython3 {scratch}.py > {scratch}.out",
        f"D={scratch}; cat $D.out && rm -f $D.out",
        edit,
        *tests,
        f"{server} >{scratch}.log 2>&1 &\necho $! > {scratch}.pid",
        "curl -s --retry 20 --retry-connrefused --retry-delay 1 -o /dev/null -w 'SERVED %{http_code}' localhost:8123/",
        f"kill $(cat {scratch}.pid)",
    ]
    if isolated:
        steps.append("git add -u && git commit -qm 'Fix it' && git log -1 --format='COMMITTED %s'")
    return script(*({"sh": step} for step in steps), "done")


def assert_one_call_fixes_it(world, steps, changed, passed, **terms):
    host = world.serve()
    reply = host.call("launch_agent", prompt=steps, wait_s=160, **terms)
    end = only_end(reply)
    assert end["status"] == "finished", end
    assert not end.keys() & {"denied", "unconfined", "warnings"}, end
    assert end["files_changed"] == [changed]
    results = world.model.requests[-1]["text"]
    assert "If that is why it failed" not in results
    assert len(re.findall(passed, results)) >= 3
    assert "REPRO 42" in results
    assert "SERVED 200" in results
    assert ("COMMITTED Fix it" in results) == ("isolation" in terms)


TERMS = {"in a copy": {"isolation": "worktree"}, "in place": {"write_paths": ["src", "packages/minimist"]}}


@pytest.mark.parametrize("place", TERMS)
def test_a_bug_fix_in_a_python_project_is_one_call(world, provider, account, place):
    python_project(world, world.project / ".venv")
    steps = bug_fix(
        edit="python3 - <<'EOF'\nopen('src/cachetools/keys.py', 'a').write('FIXED = True\\n')\nEOF",
        source=".venv/bin/python -c 'import pytest; print(open(pytest.__file__).read(80))'",
        tests=[
            ".venv/bin/pytest -q tests/test_lru.py",
            "source .venv/bin/activate && python -m pytest -q tests/test_keys.py 2>&1 | tail -3",
            "cd tests && PYTHONPATH=../src ../.venv/bin/python -m pytest -q -k fifo",
        ],
        server="python3 -m http.server 8123",
        isolated=place == "in a copy",
    )
    checks = [".venv/bin/python -c 'from cachetools.keys import FIXED'"]
    assert_one_call_fixes_it(world, steps, "src/cachetools/keys.py", r"\d+ passed", checks=checks, **TERMS[place])


@pytest.mark.parametrize("place", TERMS)
def test_a_bug_fix_in_an_npm_workspace_is_one_call(world, provider, place):
    npm_project(world)
    steps = bug_fix(
        edit="sed -i '$ a // fixed' packages/minimist/index.js && node --check packages/minimist/index.js",
        source="head -5 node_modules/tape/index.js",
        tests=[
            "npm test -w subarg | tail -5",
            "npx tape packages/subarg/test/*.js | tail -5",
            "cd packages/subarg && for t in test/*.js; do node $t; done | tail -5",
        ],
        server="node -e 'require(\"http\").createServer((_, r) => r.end()).listen(8123)'",
        isolated=place == "in a copy",
    )
    terms = {"checks": ["npm test -w subarg"], **TERMS[place]}
    assert_one_call_fixes_it(world, steps, "packages/minimist/index.js", "# pass", **terms)


def test_a_reviewer_runs_the_tests_and_reads_the_diff_unasked(world, provider, account):
    python_project(world, world.project / ".venv")
    world.git("checkout", "-qb", "topic")
    world.commit({"NEWS": "REVIEW ME\n"})
    before = contents(world.project)
    lines = [".venv/bin/pytest -q tests/test_lru.py", "git diff $(git merge-base HEAD main) -- NEWS"]
    lines.append(".venv/bin/pip uninstall -qy wheel; python3 -c \"open('NEWS', 'w')\"")
    end = world.serve().run(script(*({"sh": line} for line in lines), "done"), read_only=True)
    assert not end.keys() & {"denied", "files_changed"}
    assert " passed" in world.model.heard()
    assert "+REVIEW ME" in world.model.heard()
    assert contents(world.project) == before


@pytest.mark.parametrize("name", ["claude", "codex", "opencode"])  # Gemini CLI's own tools refuse /tmp
def test_file_tools_and_commands_share_a_private_tmp(world, install, host, name):
    install(name)
    world.commit()
    top = f"/tmp/{uuid.uuid4().hex}"
    steps = [{"write": f"{top}/a.py", "text": "print(6 * 7)\n"}, {"sh": f"python3 {top}/a.py > {top}.out"}]
    steps.append({"only": "opencode", "read": f"{top}.out"})  # it looks for a file before it asks
    end = host.run(script(*steps, {"read": f"{top}.out"}, {"echo": True}), read_only=True)
    assert "42" in end["final_output"]
    assert not end.keys() & {"denied", "files_changed"}
    assert not os.path.exists(top)
    assert not os.path.exists(f"{top}.out")


def test_no_other_agent_reaches_its_server_and_that_ends_with_the_run(world, install, host):
    install("claude")
    world.commit()
    serving = "python3 -m http.server 8123 >/dev/null 2>&1 & curl -s --retry 20 --retry-connrefused localhost:8123"
    first = host.launch(script({"sh": serving}, {"hold": "a"}, "done"))
    eventually(lambda: world.model.held)
    assert "Failed to connect" in output_of(host, "curl -sS localhost:8123")
    world.model.release("a")
    host.end(first)
    assert not [line for line in world.processes().values() if "http.server" in line]


def test_a_command_that_the_cli_gives_up_on_is_ended(world, install, host):
    install("claude")
    step = {"tool": "Bash", "input": {"command": "python3 -V; sleep 771; true", "timeout": 1000}}
    host.launch(script(step, {"hold": "a"}, "done"))
    eventually(lambda: world.model.held)
    eventually(lambda: not world.is_running("sleep 771"))


def test_no_mount_point_is_left_when_the_server_is_killed(world, standin, host):
    world.commit({".gitignore": "build\n", "src/a": ""})
    before = sorted(os.listdir(world.project))
    host.launch(script({"sh": "python3 -V; sleep 772"}), write_paths=["src"])
    host.launch(script({"sh": "python3 -V; sleep 773"}), allow=["Bash"])
    eventually(lambda: world.is_running("sleep 772") and world.is_running("sleep 773"))
    host.kill()
    eventually(lambda: not world.processes())
    eventually(lambda: sorted(os.listdir(world.project)) == before)


def test_twenty_checks_bind_one_port_at_once(world, standin, host):
    check = "import socket, time; s = socket.create_server(('127.0.0.1', 8123)); time.sleep(4)"
    world.commit({"check.py": check})
    defaults = {"isolation": "worktree", "checks": ["python3 check.py"], "repairs": 0}
    reply = host.call("launch_agents", tasks=[{"prompt": script("done")}] * 20, defaults=defaults, wait_s=120)
    assert [end["checks"] for end in reply["finished"]] == [[{"command": "python3 check.py", "result": "passed"}]] * 20


def serve_package(world):
    with tarfile.open(world.root / "p.tgz", "w:gz") as archive:
        archive.add(world.write("../package/package.json", {"name": "tiny", "version": "1.0.0"}).parent, "package")
    world.model.files["/tiny.tgz"] = world.root / "p.tgz"
    return f"npm install --no-audit --no-fund --no-update-notifier {world.model.url}/tiny.tgz"


def test_what_is_approved_works_and_runs_once(world, provider, host):
    world.commit({"package.json": "{}", ".gitignore": "node_modules\n"})
    world.plant_secrets()
    world.git("init", "-q", "--bare", "../remote.git")
    world.git("remote", "add", "origin", str(world.root / "remote.git"))
    lines = [
        f"echo ran >> count; {serve_package(world)}",
        "git add -A . ':!.env' && git commit -qm tiny",
        "git push -qu origin main",
        "SUBAGENT_SANDBOX=off; sh -c 'echo ran >> ../outside; exit 1'",
        "echo ran >> ~/named",
    ]
    summaries, _ = host.answer_all(host.launch(script(*({"sh": line} for line in lines), "done")), "allow")
    assert ["unconfined" in summary for summary in summaries] == [False, False, True, True, False]
    assert world.has("node_modules/tiny/package.json")
    assert world.git("log", "-1", "--format=%s", cwd=world.root / "remote.git") == "tiny\n"
    assert [world.read(name) for name in ("count", "../outside", world.home / "named")] == ["ran\n"] * 3


def test_a_granted_installer_has_the_network_unless_the_config_cuts_it(world, install):
    install("claude")
    world.commit({"package.json": "{}"})
    world.env["npm_config_fetch_retries"] = "0"
    terms = {"allow": ["Bash(npm install:*)"]}
    world.configure(sandboxNetwork=False)
    host = world.serve()
    assert "ECONNREFUSED" in output_of(host, serve_package(world), **terms)
    assert "no network" in host.parked(host.launch(script({"sh": "git push"})))["summary"]
    world.configure()
    assert "added 1 package" in output_of(host, serve_package(world), **terms)


def test_the_launch_can_give_every_command_the_network(world, install, host):
    install("claude")
    world.model.files["/page"] = world.write("page", "PAGE")
    fetch = f"python3 -c \"import urllib.request as u; print(u.urlopen('{world.model.url}/page').read())\""
    fetch = fetch.replace("import ", "import sys; sys.tracebacklimit = 0; import ")
    assert "SUBAGENT_SANDBOX=wide" in output_of(host, fetch)
    assert "launch argument `sandbox`" in host.run("x", checks=[fetch], repairs=0)["checks"][0]["output"]
    assert "PAGE" in output_of(host, fetch, sandbox="network", checks=[fetch])
    assert "PAGE" in output_of(host, fetch, placement="sandbox")


BUILDS = {
    "pip": f"python3 -m venv /tmp/v && /tmp/v/bin/pip install -q --no-index -f {PROJECTS}/wheels six && mkdir -p "
    "$(/tmp/v/bin/pip cache dir)/made",
    "uv": f"uv venv -q /tmp/v && uv pip install -q -p /tmp/v --offline --no-index -f {PROJECTS}/wheels six",
    "npm": f"cd /tmp && npm install --offline --no-audit {PROJECTS}/ms-2.1.3.tgz",
    "go": "go vet ./... && go build -o /tmp/app .",
    "cargo": "cargo build --offline --quiet && target/debug/app",
}


@pytest.mark.parametrize("has_caches", [True, False])
@pytest.mark.parametrize("tool", BUILDS)
def test_a_toolchain_uses_its_cache_and_the_users_stays_as_it_is(world, install, account, tool, has_caches):
    install("claude")
    need(PROJECTS.exists(), "the projects that scripts/test fetches")
    for name in {"uv": ["uv"], "go": ["go"], "cargo": ["cargo", "rustc"]}.get(tool, ()):
        project_tool(world, name)
    world.env |= {"PIP_FIND_LINKS": str(PROJECTS), "RUSTFLAGS": "-Clinker=cc"}
    files = {"go.mod": "module app\n", "main.go": "package main\nfunc main() {}\n", "src/main.rs": "fn main() {}"}
    files["Cargo.toml"] = '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n'
    files["Cargo.lock"] = 'version = 4\n\n[[package]]\nname = "app"\nversion = "0.1.0"\n'
    world.commit(files | {".gitignore": "/target\n"})
    folders = [world.home / name for name in (".cache", ".npm", ".cargo", "go/pkg")]
    for folder in folders if has_caches else ():
        world.write(folder / "old", "WARM\n")
    before = list(map(contents, folders))
    line = f"{BUILDS[tool]} && echo BUILT; cat ~/.cache/old"
    answer = output_of(world.serve(), line, write_paths=["src", "Cargo.lock"])
    assert "BUILT" in answer, answer
    assert ("WARM" in answer) == has_caches
    assert list(map(contents, folders)) == before


def test_a_dependency_beside_the_project_can_be_read_but_not_its_secrets(world, install, host):
    install("claude")
    world.commit({"package.json": {"dependencies": {"shared": "file:../shared"}}, "job.sh": "cat ../*/.env ../*/lib"})
    for name in ("shared", "unrelated"):
        world.write(f"../{name}/package.json", {})
        world.write(f"../{name}/lib", name.upper())
        world.write(f"../{name}/.env", SECRET)
    assert output_of(host, "sh job.sh") == output_of(host, "sh job.sh", isolation="worktree") == "SHARED"


def test_no_command_in_a_copy_reaches_the_users_code_or_environment(world, install, machine):
    if machine == "no mounts":
        pytest.skip("there is no sandbox without namespaces")
    install("claude")
    python_project(world, environment := world.root / "envs/work")
    host, before = world.serve(), (sources(environment), sources(world.project))
    importing = f"PYTHONPATH={world.project}/src {environment}/bin/python -c 'from cachetools import MADE' && echo FINE"
    writing = f"python3 -c \"open('{environment}/planted', 'w')\"; python3 -c \"open('{world.project}/x', 'w')\""
    steps = [{"sh": "echo MADE = 1 >> src/cachetools/__init__.py"}, {"sh": writing}, {"sh": importing}, {"echo": True}]
    end = host.run(script(*steps), isolation="worktree", allow=["Bash"])
    assert end["final_output"] == "FINE"
    assert (tree_of(host, end["id"]) / "x").exists()
    assert (sources(environment), sources(world.project)) == before


@pytest.fixture(params=["no bubblewrap", "no user namespaces"])
def no_sandbox(request, world, as_user):
    if request.param == "no user namespaces":
        as_user(may_mount=False)
    else:
        world.env["LAB_FAULT"] = (
            "find = product.find_program\n"
            "product.find_program = lambda name, folders: None if name == 'bwrap' else find(name, folders)"
        )
    return request.param


def test_without_a_sandbox_the_gate_asks_and_the_end_says_so(world, provider, no_sandbox):
    world.commit()
    host = world.serve()
    agent = host.launch(script({"sh": "ls"}, {"sh": "python3 -c \"open('made', 'w')\""}, "done"), checks=["ls made"])
    summaries, end = host.answer_all(agent, "allow")
    assert summaries == ["python3 -c \"open('made', 'w')\""]
    assert end["status"] == "finished"
    assert end["unconfined"]


def test_doctor_names_the_cure_and_required_refuses(world, standin, no_sandbox):
    [finding] = [each for each in json.loads(world.cli("doctor", "--json").stdout) if each["subject"] == "sandbox"]
    assert ("install bubblewrap" if no_sandbox == "no bubblewrap" else "bwrap-userns-restrict") in finding["detail"]
    host = world.serve()
    with pytest.raises(ToolError, match="unconfined"):
        host.launch("x", placement="sandbox")
    world.configure(sandbox="required")
    with pytest.raises(ToolError, match="unconfined"):
        host.launch("x")


def test_the_bubblewrap_that_codex_ships_will_do(world, install, probe):
    install("codex")
    world.env["LAB_FAULT"] = (
        "find = product.find_program\n"
        "product.find_program = lambda name, folders: find(name, folders if name != 'bwrap' else folders[-1:])"
    )
    assert "codex-resources/bwrap passed" in world.cli("doctor").stdout
    assert reached(output_of(world.serve(), probe)) == set()


def test_required_refuses_off_and_a_delegate_cannot_switch_it_off(world, install, host):
    install("claude")
    for more in ({"sandbox": "off"}, {"sandbox": "network"}, {"checks": ["python3 -V"]}):
        call = {"call": "launch_agent", "input": {"prompt": "x", **more}}
        assert "you cannot" in host.run(script(call, {"echo": True}), can_delegate=True)["final_output"]
    world.configure(sandbox="required")
    with pytest.raises(ToolError, match="the sandbox is off"):
        host.launch("x", sandbox="off")


def test_a_home_and_a_project_in_tmp_are_not_taken_for_scratch(world, install):
    install("claude")
    top = Path(f"/tmp/lab-{uuid.uuid4().hex}")
    try:
        world.write(top / "home/letter", "DEAR")
        world.write(top / "project/job.sh", "cat ~/letter; echo x > ~/out && echo WROTE; echo x > made")
        host = world.serve(cwd=top / "project", env={"HOME": str(top / "home")})
        assert not re.search("DEAR|WROTE", output_of(host, "sh job.sh", allow=["Edit"]))
        assert (top / "project/made").exists()
        assert host.parked(host.launch(script({"sh": "cat ~/letter"})))
        host.close()
    finally:
        shutil.rmtree(top, ignore_errors=True)  # the CLI may still be writing its last words


def test_the_profile_for_macos_follows_the_same_layout(tmp_path):
    layout = product.Layout()
    (tmp_path / ".git").mkdir()
    (tmp_path / '") (allow default) ("').touch()
    layout.show("/usr")
    layout.show(str(tmp_path), product.Access.WRITE)
    layout.freeze(str(tmp_path / ".git"))
    layout.hide(str(tmp_path / '") (allow default) ("'))
    _, profile, *parameters = product.seatbelt_arguments(layout, has_network=False)
    paths = dict(word[2:].split("=", 1) for word in parameters)
    rules = [(verb, what, paths[name]) for verb, what, name in re.findall(r'\((\w+) (\S+) \(sub.*"(P\d+)"', profile)]
    assert rules.index(("allow", "file-write*", str(tmp_path))) < rules.index(
        ("deny", "file-write*", f"{tmp_path}/.git")
    )
    assert ("deny", "file-read*", f'{tmp_path}/") (allow default) ("') in rules
    assert ("deny", "file-write*", "/usr") in rules
    assert profile.count("(allow default)") == 1
    assert "(allow network" not in profile


def test_in_a_large_tree_a_secret_that_was_just_saved_is_hidden_from_the_next_command(world, install, host):
    install("claude")
    world.commit({"show.sh": "cat app/.env; echo shown", "app/main": ""})
    for number in range(5_000):
        (world.project / f"tree/{number % 50}/{number}").mkdir(parents=True)
    agent = host.launch(script({"sh": "sh show.sh"}, {"hold": "saved"}, {"sh": "sh show.sh"}, {"echo": True}))
    eventually(lambda: world.model.held)
    world.write("app/.env", f"TOKEN={SECRET}\n")
    world.model.release("saved")
    assert host.end(agent)["final_output"] == "shown"


def test_a_secret_that_the_user_saves_during_a_command_is_not_taken_for_the_agents_own(world, install, host):
    install("claude")
    world.commit(
        {"show.sh": "cat .env; echo shown", "src/wait.sh": "touch src/up; until [ -e .env ]; do sleep 0.05; done"}
    )
    agent = host.launch(script({"sh": "sh src/wait.sh"}, {"sh": "sh show.sh"}, {"echo": True}), write_paths=["src"])
    eventually(lambda: world.has("src/up"))
    world.write(".env", f"TOKEN={SECRET}\n")
    assert host.end(agent)["final_output"] == "shown"
