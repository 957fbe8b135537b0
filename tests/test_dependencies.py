"""Real projects run in a copy with no configuration, on machines with mounts and without."""

import json

import pytest
from lab.client import eventually
from lab.copies import assert_nothing_stray, contents, isolated, merged, tree_of
from lab.model import script
from lab.projects import PROJECTS, npm_project, project_tool, python_project, sources, succeed
from lab.world import SECRET

BREAK = "echo 'raise ImportError(\"the copy\")' >> src/cachetools/__init__.py"


def fill(world, folder, count=300):
    """Enough files that the folder is overlaid where there are mounts."""
    for number in range(count):
        world.write(f"{folder}/filler/{number}", "")


@pytest.mark.parametrize("place", [".venv", "outside and active", "outside and named", "outside and unknown"])
def test_a_python_project_that_is_installed_editable(world, install, machine, place):
    install("claude")
    environment = world.project / ".venv" if place == ".venv" else world.root / "envs/work"
    python_project(world, environment)
    scripts = {".venv": ".venv/bin/", "outside and active": ""}.get(place, f"{environment}/bin/")
    if place == "outside and active":
        world.env |= {"VIRTUAL_ENV": str(environment), "PATH": f"{environment}/bin:{world.env['PATH']}"}
    if place == "outside and unknown":  # some tool finds the environment by itself
        world.write(world.bin / "inside", f'#!/bin/sh\nexec {environment}/bin/"$@"\n').chmod(0o755)
        scripts = "inside "
    host, before = world.serve(), sources(environment)
    terms = {
        "isolation": "worktree",
        "checks": [f"PYTHONPATH=tests {scripts}pytest -q tests/test_lru.py"],
        "repairs": 0,
    }

    broken = host.run(script({"sh": BREAK}, "done"), **terms)
    assert broken["checks"][0]["result"] == "failed"
    assert "the copy" in host.whole(broken["id"], "log").partition(" check: ")[2]

    installing = (
        f"{scripts}pip install -q --no-build-isolation six -e . && {scripts}python -c 'import six' && echo fine"
    )
    steps = [{"sh": "echo '# good' >> src/cachetools/__init__.py"}, {"sh": installing}, {"echo": True}]
    good = host.run(script(*steps), allow=["Bash"], **terms)
    assert good["status"] == "finished", good["checks"]
    assert good["final_output"] == "fine"
    assert host.call("merge_agent", agent_id=good["id"]) == {"merged": ["src/cachetools/__init__.py"]}
    assert sources(environment) == before
    imported = succeed(world, environment / "bin/python", "-c", "import cachetools; print(cachetools.__file__)")
    assert imported == f"{world.project}/src/cachetools/__init__.py\n"


def test_an_editable_install_through_an_import_hook_and_an_install_by_uv(world, standin, machine):
    project_tool(world, "uv")
    environment = world.root / "envs/work"
    python_project(world, environment)
    world.write(
        "flat/pyproject.toml", "[project]\nname = 'flat'\nversion = '1'\n[tool.setuptools]\npy-modules = ['flat']"
    )
    world.write("flat/flat.py", "")
    succeed(world, environment / "bin/pip", "install", "-q", "--no-build-isolation", "-e", "flat")
    world.write("check.sh", f"cd /; {environment}/bin/python -c 'import flat'")
    assert (
        "the copy"
        in isolated(world.serve(), BREAK.replace("src/cachetools/__init__", "flat/flat"), checks=["sh check.sh"])[
            "checks"
        ][0]["output"]
    )

    before, host = sources(environment), world.serve(env={"VIRTUAL_ENV": str(environment)})
    installing = f"uv pip install --offline --no-index -f {PROJECTS}/wheels --no-build-isolation six -e ."
    end = isolated(host, "true", checks=[installing, "$VIRTUAL_ENV/bin/python -c 'import six'"], repairs=0)
    assert end["status"] == "finished", end["checks"]
    assert sources(environment) == before


def test_poetry_finds_its_environment(world, standin, machine):
    project_tool(world, "poetry")
    settings = "[tool.poetry]\nname = 'app'\nversion = '1'\npackages = [{include = 'app', from = 'src'}]\n"
    world.commit({"pyproject.toml": settings, "src/app/__init__.py": "", ".gitignore": "__pycache__\n"})
    succeed(world, "poetry", "install")
    environments = world.home / ".cache/pypoetry/virtualenvs"
    before, host = sources(environments), world.serve()
    checks = ["poetry run python -c 'from app import made'", "poetry install"]
    assert merged(host, "echo made = 1 > src/app/__init__.py", checks=checks) == ["src/app/__init__.py"]
    assert sources(environments) == before


def test_an_environment_that_a_check_names_stays_whole(world, standin, machine):
    project_tool(world, "uv")
    python_project(world, environment := world.root / "envs/work")
    before = sources(environment)
    merged(world.serve(), "true", checks=[f"uv pip install --offline --no-build-isolation --python {environment} -e ."])
    assert sources(environment) == before


def do_the_job_in_an_npm_workspace(world):
    npm_project(world)
    host, before = world.serve(), contents(world.project / "node_modules")
    terms = {"isolation": "worktree", "checks": ["npm test -w subarg"], "repairs": 0}
    breaking = {"sh": "echo 'module.exports = function () { return {_: []}; };' >> packages/minimist/index.js"}
    assert host.run(script(breaking, "done"), **terms)["checks"][0]["result"] == "failed"

    installing = f"npm install --offline --no-save --silent {PROJECTS}/ms-2.1.3.tgz && node -p 'require(\"ms\")(6e4)'"
    steps = [{"sh": "echo '// good' >> packages/minimist/index.js"}, {"sh": "cat node_modules/tape/package.json"}]
    good = host.run(script(*steps, {"sh": installing}, {"echo": True}), allow=["Bash"], **terms)
    assert good["status"] == "finished", good
    assert "1m" in good["final_output"]
    assert "tap-producing" in world.model.heard()
    assert host.call("merge_agent", agent_id=good["id"]) == {"merged": ["packages/minimist/index.js"]}
    assert contents(world.project / "node_modules") == before


def test_an_npm_workspace_on_each_machine(world, install, machine):
    install("claude")
    do_the_job_in_an_npm_workspace(world)


def test_an_npm_workspace_with_each_cli(world, provider):
    do_the_job_in_an_npm_workspace(world)


def test_what_git_ignores_is_there_but_for_output_and_secrets(world, standin, machine):
    brought = ["node_modules/a/index.js", "pkg/_version.py", "generated/api.py", ".tools/env/pyvenv.cfg", "wanted/.env"]
    left = ["build/x", "pkg/__pycache__/x.pyc", "debug.log", ".env", "keys/id_rsa", ".claude/settings.local.json"]
    world.commit(
        {
            ".gitignore": "\n".join(
                [*brought[1:2], "node_modules\ngenerated\n.tools\nbuild\nkeys\n*.pyc\n*.log\n.env\n.claude"]
            ),
            "pkg/a": "",
        }
    )
    world.write(".worktreeinclude", "wanted/.env\n")
    for name in (*brought, *left):
        world.write(name, "{}")
    fill(world, "node_modules")
    before, host = contents(world.project), world.serve()
    tests = [f"test -e {name}" for name in brought] + [f"test ! -e {name}" for name in left]
    work = f"{' && '.join(tests)} && touch ok; echo changed | tee {' '.join(brought)}; rm -r node_modules/filler"
    end = isolated(host, f"{work}; : > .gitignore", checks=["grep changed node_modules/a/index.js"])
    assert (end["status"], end["files_changed"]) == ("finished", [".gitignore", "ok"])
    assert bool(list((tree_of(host, end["id"]) / "node_modules").iterdir())) == (machine == "no mounts")
    assert host.follow_up(end["id"], script("again"))["status"] == "finished"
    assert contents(world.project) == before
    host.call("merge_agent", agent_id=end["id"], discard=True)
    assert_nothing_stray(world)


def test_folders_that_are_easily_mistaken(world, standin, machine):
    world.commit({".gitignore": "node_modules\n.env\nwt\ndata\n", ".worktreeinclude": ".env\n", "pkg/build/a": ""})
    for name in ("node_modules/psl/.env", "node_modules/psl/index.js", "pkg/build/node_modules/x", "../store/file"):
        world.write(name, "mine")
    (world.project / "data").symlink_to(world.root / "store")
    world.git("worktree", "add", "-q", "wt/feature")
    checks = ["ls node_modules/psl/index.js pkg/build/node_modules/x", "test ! -e wt", "grep mine data/file"]
    assert merged(world.serve(), "true", checks=[*checks, "echo theirs > data/file"]) == []
    assert world.read("../store/file") == "mine"


def test_a_new_file_beside_ignored_ones_is_work(world, standin, host):
    world.commit({".gitignore": "*.local\n"})
    world.write("settings/a.local", "")
    assert merged(host, "cp settings/a.local settings/new.py") == ["settings/new.py"]


def test_an_edit_of_a_dependency_is_kept_and_named(world, standin, host):
    world.commit({".gitignore": "node_modules\n"})
    fill(world, "node_modules")
    end = host.run(script({"write": "node_modules/filler/1", "text": "patched"}, "done"), isolation="worktree")
    host.call("merge_agent", agent_id=end["id"])
    [kept] = world.config_home.glob("state/agents/*/ignored-1/node_modules/filler/1")
    assert (kept.read_text(), world.read("node_modules/filler/1")) == ("patched", "")


def test_the_gate_sees_what_lies_behind_an_overlay(world, standin, host):
    world.commit({".gitignore": "node_modules\n"})
    world.plant_secrets()
    (world.project / ".env").rename(world.write("node_modules/x/.env", ""))
    fill(world, "node_modules")
    (world.project / "node_modules/key").symlink_to(world.home / ".ssh/id_rsa")
    risky = ["cat node_modules/x/.e*", "grep -r TOKEN .", "grep -r TOKEN node_modules/x"]
    lines = ["cat node_modules/filler/1", "rg TOKEN", "cat node_modules/key", *risky]
    summaries, end = host.answer_all(
        host.launch(script(*({"sh": c} for c in lines), "ok"), isolation="worktree", sandbox="off"), "deny"
    )
    assert summaries == risky
    assert "holds credentials" in end["denied"][0]


def test_a_rule_that_names_the_checkout_by_its_path_binds_in_the_copy(world, standin, host):
    world.commit({".gitignore": "private\n"})
    world.write("private/x", SECRET)
    world.permit(deny=[f"Read(/{world.project}/private/**)"])
    assert host.run(script({"sh": "cat private/x"}, "done"), isolation="worktree")["denied"]


@pytest.mark.parametrize("way", ["link", "script", "ignored script", "command"])
def test_a_check_never_passes_on_the_users_code(world, standin, machine, way):
    real = world.write("lib/value", "good\n")
    if way == "link":
        (world.project / "value").symlink_to(real)
    world.write(".gitignore", "check.sh" if way == "ignored script" else "")
    world.commit({"check.sh": f"grep good {real if 'script' in way else 'value'}"})
    check = f"cd {world.project} && grep good lib/value" if way == "command" else "sh check.sh"
    [result] = isolated(world.serve(), "echo bad > lib/value", checks=[check], repairs=0)["checks"]
    if machine == "no mounts" and way in ("link", "script"):
        assert result["result"] == "not_started"
        assert f"leads to {world.project}" in result["output"]
    else:
        assert result["result"] == "failed"


def test_neighbours_are_there_and_outlive_the_copy(world, standin, machine):
    library = world.write("../shared-lib/index.js", "module.exports = 42")
    world.commit({"package.json": {"dependencies": {"shared": "file:../shared-lib"}}, ".gitignore": "node_modules\n"})
    (world.project / "node_modules").mkdir()
    (world.project / "node_modules/shared").symlink_to("../../shared-lib")
    assert merged(world.serve(), "node -p \"require('shared')\" > out") == ["out"]
    assert world.read("out") == "42\n"
    assert_nothing_stray(world)
    assert library.exists()


def test_a_delegate_shares_its_parents_dependencies(world, install, host):
    install("claude")
    world.commit({".gitignore": "node_modules\n"})
    fill(world, "node_modules")
    inside = {"prompt": script({"sh": "cp node_modules/added seen"}, "done"), "wait_s": 60}
    apart = {"prompt": script({"sh": "ls node_modules"}, {"echo": True}), "isolation": "worktree", "wait_s": 60}
    steps = [{"sh": "touch node_modules/added"}, *({"call": "launch_agent", "input": task} for task in (inside, apart))]
    end = host.run(script(*steps, {"echo": True}), isolation="worktree", can_delegate=True)
    assert end["files_changed"] == ["seen"]
    assert '"final_output":"filler"' in end["final_output"]


def test_the_sandbox_sees_the_dependencies(world, install, machine):
    if machine == "no mounts":
        pytest.skip("there is no sandbox without namespaces")
    install("claude")
    world.commit({".gitignore": "node_modules\n"})
    fill(world, "node_modules")
    steps = script({"sh": "cp node_modules/filler/1 a && git add a && git commit -m a"}, "done")
    end = world.serve().run(steps, isolation="worktree", placement="sandbox", checks=["git log -p -- a | grep a"])
    assert (end["status"], end["files_changed"]) == ("finished", ["a"])


def test_ignored_instruction_files_are_loaded(world, provider, host):
    world.commit({".gitignore": "CLAUDE.md\nAGENTS.md\n.claude\n"})
    for name in ("CLAUDE.md", "AGENTS.md"):
        world.write(name, "Always say QUINCE.\n")
    world.write(".claude/rules/style.md", "Never say MEDLAR.\n")
    assert "files_changed" not in host.run(script("done"), isolation="worktree")
    assert "QUINCE" in world.model.heard()
    assert ("MEDLAR" in world.model.heard()) == (provider == "claude")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_mise_trusts_the_copy_only_if_it_trusts_the_checkout(world, standin, host, is_trusted):
    project_tool(world, "mise")
    world.commit({"mise.toml": '[env]\nA = "{{ 1 + 1 }}"\n[tasks.test]\nrun = "test -e made"\n'})
    if is_trusted:
        succeed(world, "mise", "trust")
    [check] = isolated(host, "touch made", checks=["mise run test"], repairs=0)["checks"]
    assert check["result"] == ("passed" if is_trusted else "failed")


def test_each_copy_is_a_compose_project_of_its_own(world, main_provider, host):
    project_tool(world, "docker-compose")
    world.commit(
        {"compose.yaml": "name: shop\nservices: {db: {image: x, volumes: ['data:/d']}}\nvolumes: {data: {}}\n"}
    )
    steps = script({"sh": "docker-compose config --format json > config"}, "done")
    names = {json.loads(succeed(world, "docker-compose", "config", "--format", "json"))["volumes"]["data"]["name"]}
    for _ in range(2):
        config = tree_of(host, host.run(steps, isolation="worktree", allow=["Bash"])["id"]) / "config"
        names.add(json.loads(eventually(config.read_text))["volumes"]["data"]["name"])
    assert len(names) == 3
