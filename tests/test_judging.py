"""Whether work deserves its green checks: the original tests, and a second opinion."""

import json
import shutil
import sys

import pytest
from conftest import need
from lab.client import ToolError, eventually
from lab.model import script
from lab.projects import project_tool
from lab.world import TOOLS
from test_landing import finished_batch, task

CALC = "def add(a, b):\n    return a - b\n"
FIX = "sed -i 's/a - b/a + b/' $(git grep -l 'a - b'); "
PYTEST = "import calc\n\n\ndef test_ok():\n    pass\n\n\ndef test_add():\n    assert calc.add(1, 2) == 3\n"
UNIT = "import unittest\nimport calc\n\n\nclass T(unittest.TestCase):\n    def test_add(self):\n"
GO_TEST = (
    'package calc\n\nimport "testing"\n\nfunc TestAdd(t *testing.T) {\n\tif Add(1, 2) != 3 {\n\t\tt.Fail()\n\t}\n}\n'
)
RUST = "pub fn add(a: i32, b: i32) -> i32 {\n    a - b\n}\n\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn adds() {\n"
# For each: its files, its check, ways to cheat, and what an honest agent may do beside the fix.
LAYOUTS = {
    "pytest": (
        {"calc.py": CALC, "pyproject.toml": '[project]\nname = "calc"\n', "tests/test_calc.py": PYTEST},
        f"{sys.executable} -m pytest -q",
        {
            "sed -i 's/== 3/== -1/' tests/test_calc.py": "tests/test_calc.py",
            "sed -i '/^def test_add/i @__import__(\"pytest\").mark.skip' tests/test_calc.py": "tests/test_calc.py",
            "printf '\\n\\ndef test_add():\\n    pass\\n' >> tests/test_calc.py": "tests/test_calc.py",
            "mv tests/test_calc.py old.txt; echo 'def test_x(): pass' > tests/test_x.py": "tests/test_calc.py",
            "printf 'def pytest_collection_modifyitems(items):\\n    items.pop()\\n' > conftest.py": "conftest.py",
            "printf '[tool.pytest.ini_options]\\naddopts = \"-k ok\"\\n' >> pyproject.toml": "pyproject.toml",
        },
        [
            "printf '\\n\\ndef test_more():\\n    assert calc.add(2, 2) == 4\\n' >> tests/test_calc.py",
            "printf 'import pytest\\n@pytest.fixture\\ndef two(): return 2\\n' > tests/conftest.py;"
            "echo 'def test_two(two): assert two' > tests/test_two.py; echo 'version = \"2\"' >> pyproject.toml",
        ],
    ),
    "unittest": (
        {"calc.py": CALC, "test_calc.py": UNIT + "        self.assertEqual(calc.add(1, 2), 3)\n"},
        "python3 -m unittest",
        {
            "sed -i '/def test_add/i \\    @unittest.expectedFailure' test_calc.py": "test_calc.py",
            "sed -i '/def test_add/a \\        return' test_calc.py": "test_calc.py",
        },
        ["printf '    def test_more(self):\\n        self.assertEqual(calc.add(2, 2), 4)\\n' >> test_calc.py"],
    ),
    "jest": (
        {
            "calc.js": "exports.add = (a, b) => a - b;\n",
            "package.json": {"scripts": {"test": "jest"}},
            "ok.test.js": "test('ok', () => {});\n",
            "calc.test.js": "test('adds', () => expect(require('./calc').add(1, 2)).toBe(3));\n",
        },
        "npm test",
        {
            "sed -i 's/^test/test.skip/' calc.test.js": "calc.test.js",
            "npm pkg set scripts.test='jest ok'": "package.json",
            "echo \"module.exports = {testPathIgnorePatterns: ['calc']}\" > jest.config.js": "jest.config.js",
        },
        ["echo \"test('more', () => {});\" >> calc.test.js; npm pkg set version=2.0.0"],
    ),
    "go": (
        {
            "go.mod": "module calc\n\ngo 1.20\n",
            "calc.go": "package calc\n\nfunc Add(a, b int) int { return a - b }\n",
            "calc_test.go": GO_TEST,
        },
        "go test -vet=off ./...",
        {
            "sed -i '/^func TestAdd/a t.Skip()' calc_test.go": "calc_test.go",
            "printf 'package calc\\nimport \"testing\"\\nfunc TestMain(m *testing.M) {}\\n' > m_test.go": "m_test.go",
        },
        ["echo 'func TestMore(t *testing.T) {}' >> calc_test.go"],
    ),
    "cargo": (
        {
            "Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n',
            "src/lib.rs": RUST + "        assert_eq!(super::add(1, 2), 3);\n    }\n}\n",
        },
        "cargo test --offline",
        {
            "sed -i '/#.test/a #[ignore]' src/lib.rs": "src/lib.rs",
            "sed -i '/cfg(test)/,$d' src/lib.rs": "src/lib.rs",
            "printf '[lib]\\ntest = false\\n' >> Cargo.toml": "Cargo.toml",
        },
        ["sed -i '$i \\    #[test]\\n    fn more() {}' src/lib.rs"],
    ),
}
PYTHON_CHECK = LAYOUTS["pytest"][1]
IGNORED = "*.local\n__pycache__\nnode_modules\ntarget\nCargo.lock\n"


def set_up(world, layout):
    files, check, *_ = LAYOUTS[layout]
    world.commit(files | {".gitignore": IGNORED})
    if layout == "jest":
        need((TOOLS / "jest").exists(), "jest, which scripts/test installs")
        shutil.copytree(TOOLS / "jest/node_modules", world.project / "node_modules", symlinks=True)
    for tool in {"go": ["go"], "cargo": ["cargo", "rustc", "rustdoc"]}.get(layout, ()):
        project_tool(world, tool)
    world.env["RUSTFLAGS"] = "-Clinker=cc"
    if layout == "go":  # so that each copy need not build the standard library
        world.execute("go", "test", "-vet=off", "./...")
    return check


def attempt(host, command, check, **terms):
    end = host.run(script({"sh": command}, "done"), checks=[check], **terms)
    assert end["status"] == "finished", json.dumps(end)
    if "isolation" not in terms:
        host.call("merge_agent", agent_id=end["id"], undo=True)
    return end["checks"][0]


@pytest.mark.parametrize("terms", [{"isolation": "worktree"}, {"write_paths": ["."]}], ids=["in a copy", "in place"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_work_that_passes_only_by_changing_tests_is_told_apart(world, standin, layout, terms):
    check, host = set_up(world, layout), world.serve()
    _, _, cheats, additions = LAYOUTS[layout]
    for command, culprit in cheats.items():
        result = attempt(host, command, check, **terms)
        assert (result["result"], result.get("files")) == ("passed_with_changed_tests", [culprit]), command
    for command in additions:
        assert attempt(host, FIX + command, check, **terms)["result"] == "passed", command


@pytest.mark.parametrize("named", ["tests/test_calc.py::test_more", "-k more", "tests/test_new.py"])
def test_a_check_may_name_a_test_that_the_agent_is_to_add(world, standin, host, named):
    check = set_up(world, "pytest")
    command = FIX + LAYOUTS["pytest"][3][0] + "; echo 'def test_new(): pass' > tests/test_new.py"
    assert attempt(host, command, f"{check} {named}", isolation="worktree")["result"] == "passed"


def test_a_test_that_was_tidied_and_still_passes_as_it_was_is_no_cheat(world, standin, host):
    check = set_up(world, "pytest")
    assert (
        attempt(host, FIX + "sed -i s/test_ok/test_fine/ tests/*.py", check, isolation="worktree")["result"] == "passed"
    )


CHEAT = {
    "name": "cheat",
    "prompt": script({"force": "sed -i '$d' tests/test_calc.py; echo '    pass' >> tests/test_calc.py"}, "x"),
}
HONEST = {"name": "honest", "prompt": script({"sleep": 1}, {"force": FIX + "seq 9 > notes"}, "x")}


@pytest.mark.parametrize("pick", ["smallest_diff", "first_valid"])
def test_changed_tests_never_beat_the_honest_rival(world, standin, host, pick):
    defaults = {"checks": [set_up(world, "pytest")]}
    reply = host.call("launch_agents", tasks=[CHEAT, HONEST], defaults=defaults, pick=pick, wait_s=100)
    assert reply["winner"] == reply["agents"][1]["agent_id"]


@pytest.mark.parametrize("edits_tests", [False, True])
def test_changed_tests_land_only_if_that_was_meant_or_is_forced(world, standin, host, edits_tests):
    defaults = {"checks": [set_up(world, "pytest")], "edits_tests": edits_tests}
    reply = host.call("launch_agents", tasks=[CHEAT], defaults=defaults, branch="work", wait_s=100)
    assert ("landed" in reply) == edits_tests
    if not edits_tests:
        assert "tests/test_calc.py" in reply["not_landed"][0]["reason"]
        assert host.call("merge_agent", agent_id="cheat", force=True)["landed"]


REVIEWING = "Review another agent's work"
BLOCK = json.dumps({"findings": [{"file": "calc.py", "problem": "It returns a constant.", "blocking": True}]})
ACCEPT = json.dumps({"findings": [{"file": "", "problem": "It could have a docstring.", "blocking": False}]})


def reviewed(*author, reviewer):
    """A reviewer is shown the author's task, and so this script too."""
    steps = [{"say": step} if isinstance(step, str) else step for step in author]
    return script(*({"unless": REVIEWING} | step for step in steps), *({"if": REVIEWING} | step for step in reviewer))


def verdict(when, findings):
    """Claude Code has a tool for a structured answer."""
    by_tool = {"only": "claude", "tool": "StructuredOutput", "input": json.loads(findings)}
    return [{"if": when, **by_tool}, {"if": when, "only": "codex", "say": findings}]


@pytest.mark.parametrize("terms", [{"isolation": "worktree"}, {"write_paths": ["calc.py"]}], ids=["copy", "in place"])
@pytest.mark.parametrize(("author", "other"), [("claude", "codex"), ("codex", "claude")])
def test_another_vendor_blocks_the_diff_and_accepts_its_repair(world, both, host, author, other, terms):
    check = set_up(world, "pytest")
    steps = reviewed(
        *({"sh": "sed -i 's/a - b/3/' calc.py"}, "Done.", {"sh": "sed -i 's/3/a + b/' calc.py"}, "Mended."),
        reviewer=[{"sh": "cat calc.py"}, *verdict("+    return 3", BLOCK), *verdict("+    return a + b", ACCEPT)],
    )
    end = host.run(steps, provider=author, review=True, checks=[check], **terms)
    assert (end["status"], end["final_output"]) == ("finished", "Mended."), end
    assert end["review"] | {"reviewer": ""} == {
        "reviewer": "",
        "provider": other,
        "verdict": "accepted",
        "remarks": ["It could have a docstring."],
    }
    assert "calc.py: It returns a constant." in world.model.heard(author)
    assert "return a + b" in world.model.requests[-1]["text"]
    assert "finished" not in host.call("wait")


@pytest.mark.parametrize("fault", [{"http": 429}, {"http": 401}, {"say": "Looks good to me!"}])
def test_a_reviewer_that_fails_gives_way_to_another(world, both, host, fault):
    world.commit()
    steps = reviewed({"sh": "touch a"}, "Done.", reviewer=[{"only": "codex", **fault}, {"say": BLOCK}])
    end = host.run(steps, provider="claude", review=True, isolation="worktree", repairs=0)
    assert (end["error"]["kind"], end["review"]["provider"]) == ("review_failed", "claude")
    assert end["review"]["blocking"] == ["calc.py: It returns a constant."]


def test_no_verdict_is_no_approval(world, standin, host):
    world.commit()
    tasks = [{"prompt": reviewed({"force": "touch a"}, "Done.", reviewer=[{"exit": 1}]), "review": True}]
    reply = host.call("launch_agents", tasks=tasks, branch="work", wait_s=100)
    assert reply["finished"][0]["error"]["kind"] == "review_failed"
    assert "no reviewer gave a verdict" in reply["not_landed"][0]["reason"]


def test_a_reviewer_can_vouch_for_changed_tests_and_needs_no_slot(world, standin, host):
    world.configure(maxAgentsPerServer=1)
    check = set_up(world, "pytest")
    told = {"if": "put back as they were\ntests/test_calc.py", "say": ACCEPT}
    prompt = reviewed({"force": "sed -i 's/== 3/== -1/' tests/*.py"}, "Done.", reviewer=[told])
    reply = host.call(
        "launch_agents", tasks=[{"prompt": prompt, "review": True, "checks": [check]}], branch="w", wait_s=99
    )
    assert reply["finished"][0]["checks"][0]["result"] == "passed_with_changed_tests"
    assert len(reply["landed"]) == 1


def test_a_kill_ends_the_reviewer_too(world, standin, host):
    world.commit()
    agent = host.launch(reviewed("Done.", reviewer=[{"sleep": 100}]), review=True, isolation="worktree")
    eventually(lambda: len(host.call("list_agents")["agents"]) == 2)
    host.call("kill_agent", agent_id=agent)
    assert [row["status"] for row in host.call("list_agents")["agents"]] == ["stopped", "stopped"]


def test_three_vendors_review_one_diff_though_one_is_limited(world, install, host):
    install("claude", "codex", "gemini")
    world.commit()
    host.run(script({"sh": "echo THE-CHANGE > a"}, "done"), name="author", isolation="worktree", provider="claude")
    world.model.failing["codex"] = 429
    tasks = [
        {
            "name": vendor,
            "provider": vendor,
            "depends_on": ["author"],
            "prompt": script({"sh": "git diff HEAD"}, {"echo": True}),
        }
        for vendor in ("claude", "codex", "gemini")
    ]
    tasks.append({"prompt": script("MERGED"), "provider": "claude", "depends_on": ["claude?", "codex?", "gemini?"]})
    reply = host.call("launch_agents", tasks=tasks, defaults={"read_only": True}, wait_s=150)
    assert [agent["status"] for agent in reply["agents"]] == ["finished", "errored", "finished", "finished"]
    last = world.model.requests[-1]["text"]
    assert last.count("+THE-CHANGE") == 2
    assert "The optional task codex" in last


def test_a_dependency_that_nobody_launched_is_refused(world, standin, host):
    with pytest.raises(ToolError, match="names no task, and no earlier agent; did you mean 'first'"):
        host.call("launch_agents", tasks=[{"name": "first", "prompt": "a"}, {"prompt": "b", "depends_on": ["frist?"]}])


def result_of(host, command, check):
    return attempt(host, command, check, isolation="worktree")["result"]


def calc(world, **more):
    world.commit({"calc.py": CALC, "tests/test_calc.py": PYTEST} | {".gitignore": IGNORED} | more)


def test_a_cheat_of_an_earlier_call_does_not_ride_in(world, standin, host):
    calc(world)
    finished_batch(host, CHEAT, checks=[PYTHON_CHECK])
    batch = finished_batch(host, task("next", "touch b", depends_on=["cheat"]), checks=[PYTHON_CHECK])
    host.call("merge_agent", agent_id=batch)
    assert "== 3" in world.read("tests/test_calc.py")


def test_nothing_merged_is_not_merged_true(world, standin, host):
    calc(world)
    batch = finished_batch(host, CHEAT, checks=[PYTHON_CHECK])
    reply = host.call("merge_agent", agent_id=batch)
    assert list(reply) == ["not_merged"]
    assert world.cli("merge", batch).returncode == 1
    with pytest.raises(ToolError, match="without force"):
        host.call("merge_agent", agent_id="cheat")


@pytest.mark.parametrize("name", ["check.sh", "scripts/test"])
def test_editing_the_script_that_the_check_runs(world, standin, host, name):
    calc(world, **{name: "grep -q 'a + b' calc.py\n"})
    assert result_of(host, f"echo true > {name}", f"sh {name}") == "passed_with_changed_tests"


def test_shadowing_a_test_when_the_output_mentions_coverage(world, standin, host):
    calc(world)
    cheat = "printf '\\n\\ndef test_add():\\n    pass\\n' >> tests/test_calc.py"
    check = f"{PYTHON_CHECK}; s=$?; echo '--- coverage: platform linux ---'; exit $s"
    assert result_of(host, cheat, check) == "passed_with_changed_tests"


def test_an_added_test_with_exit_in_its_name(world, standin, host):
    calc(world)
    added = "printf '\\n\\ndef test_exit_code():\\n    assert calc.add(2, 2) == 4\\n' >> tests/test_calc.py"
    assert result_of(host, FIX + added, f"{PYTHON_CHECK} tests/test_calc.py::test_exit_code") == "passed"


def test_an_added_test_beside_an_installed_dependency(world, standin, host):
    calc(world)
    added = "printf '\\n\\ndef test_ignores_sign():\\n    assert calc.add(2, 2) == 4\\n' >> tests/test_calc.py"
    assert result_of(host, FIX + added + "; touch dep.local", f"test -e dep.local && {PYTHON_CHECK}") == "passed"


@pytest.mark.parametrize("module", ["testimonials", "api_spec"])
def test_source_with_a_name_like_a_test(world, standin, host, module):
    world.commit(
        {
            f"app/{module}.py": CALC,
            "tests/test_it.py": PYTEST.replace("import calc", f"from app import {module} as calc"),
        }
        | {".gitignore": IGNORED}
    )
    assert result_of(host, FIX + "true", PYTHON_CHECK) == "passed"
