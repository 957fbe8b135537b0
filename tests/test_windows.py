"""Windows Python under Wine, with the stand-in behind an npm shim."""

import json
import shutil
import subprocess

import pytest
from conftest import need
from lab.client import ToolError, eventually, only_end
from lab.model import script
from lab.world import REPOSITORY, TOOLS, World

pytestmark = pytest.mark.slow
PYTHON = TOOLS / "python-windows/python.exe"
# What npm writes, cut to the lines that matter. Python stands in for Node, so the "script" is Python too.
SHIM = '@ECHO off\r\nSET dp0=%~dp0\r\nendLocal & goto #_undefined_# 2>NUL || "%_prog%"  "%dp0%\\lib\\cli.js" %*\r\n'
BLOCKED = script({"await": "go", "every": 0.3}, "done")


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="module")
def prefix():
    need(shutil.which("wine") and PYTHON.exists(), "Wine and a Windows Python, which scripts/test --slow installs")
    with World() as owner:
        environment = owner.env | {"WINEPREFIX": str(owner.root / "wine"), "WINEDEBUG": "-all"}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        (owner.root / "wine").mkdir()
        for command in (["wineserver", "-p"], ["wine", "winecfg", "-v", "win10"]):
            subprocess.run(command, env=environment, timeout=300, check=True, **quiet)
        yield {name: environment[name] for name in ("WINEPREFIX", "WINEDEBUG", "TMPDIR")}
        subprocess.run(["wineserver", "-k"], env=environment, **quiet)


@pytest.fixture
def windows(world, prefix):
    npm = world.root / "npm dir"
    world.write(npm / "claude.cmd", SHIM)
    world.write(npm / "lib/cli.js", (REPOSITORY / "tests/lab/standin.py").read_text())
    shutil.copy(PYTHON, npm / "node.exe")
    home = f"import os\nos.environ['USERPROFILE'] = {windows_path(world.home)!r}\n"
    start = world.root / "start.py"
    start.write_text(home + start.read_text().replace(repr(str(REPOSITORY)), repr(windows_path(REPOSITORY))))
    world.env |= prefix | {
        "WINEPATH": f"{windows_path(npm)};{windows_path(PYTHON.parent)}",
        "PYTHONHOME": windows_path(PYTHON.parent),
        "PYTHONUTF8": "0",
        "SUBAGENT_SLOT_DIR": windows_path(world.root / "slots"),
        "STANDIN_PROMPTS": windows_path(world.root / "prompts"),
    }
    world.command = ["wine", str(PYTHON), windows_path(start)]
    return world


@pytest.fixture
def serve(windows):
    """Under Wine, Python cannot start with a file as its stderr."""
    return lambda: windows.serve(stderr=subprocess.PIPE)


def sleepers(world):
    return [line for line in world.processes().values() if "time.sleep(784)" in line]


def test_the_core_job_with_a_prompt_that_cmd_exe_would_mangle(world, serve):
    host, text = serve(), 'a & b | c > d %PATH% ^ "q" é語\nsecond line '
    agent = host.launch(text + script({"write": "Out.txt", "text": "x"}, "done é語"), name="a")
    assert "Out.txt" in host.parked(agent)["summary"]
    assert "held by a" in host.run(script({"write": "OUT.TXT", "text": "y"}, "ok"), allow=["Edit"])["denied"][0]
    end = only_end(host.call("respond_permission", agent_id=agent, decision="allow", wait_s=60))
    assert (end["final_output"], end["files_changed"], world.read("Out.txt")) == ("done é語", ["Out.txt"], "x")
    assert text in json.loads(world.read("../prompts").splitlines()[0])
    assert host.follow_up(agent, script("again"))["final_output"] == "again"
    verdicts = [
        world.cli("explain", "PowerShell", line).stdout[:3] for line in ("Get-Content Out.txt", "ri x", "cat .ENV")
    ]
    assert verdicts == ["all", "ask", "ask"]


def test_the_cap_holds_across_servers_and_a_killed_servers_slots_are_free(world, serve):
    world.configure(globalConcurrentSubagents=10)
    host, other = serve(), serve()
    host.call("launch_agents", tasks=[{"prompt": BLOCKED}] * 10)
    with pytest.raises(ToolError, match="all 10 slots"):
        other.launch("x")
    assert len(json.loads(world.cli("ps", "--json").stdout)) == 10
    host.kill()
    assert other.run(script("in"), queue=True)["status"] == "finished"


@pytest.mark.parametrize("ending", ["kill_agent", "server"])
def test_a_job_object_ends_the_whole_tree(world, serve, ending):
    host = serve()
    agent = host.launch(script({"spawn": ["python", "-c", "import time; time.sleep(784)"]}, {"await": "never"}))
    eventually(lambda: sleepers(world))
    host.call("kill_agent", agent_id=agent) if ending == "kill_agent" else host.kill()
    eventually(lambda: not sleepers(world), 5)
    assert serve().status(agent) == ("stopped" if ending == "kill_agent" else "interrupted")


def test_setup_doctor_and_uninstall(world, windows):
    servers = world.write(world.home / ".claude.json", '{\r\n  "a": 1\r\n}\r\n')
    assert world.cli("setup").returncode == 0
    assert json.loads(servers.read_text())["mcpServers"]["subagent-mcp"]["command"].endswith("python.exe")
    assert world.cli("doctor").returncode == 0
    assert world.cli("uninstall").returncode == 0
    assert servers.read_bytes() == b'{\r\n  "a": 1\r\n}\r\n'
