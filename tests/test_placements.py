"""The sandbox, SSH and Slurm, with the real programs on loopback."""

import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from conftest import need
from lab.client import ToolError, eventually
from lab.model import script
from lab.world import REPOSITORY, SECRET

import subagent_mcp as product

KEYS = ["ANTHROPIC_API_KEY", "SCRIPTED_API_KEY"]
ATTEMPTS = {
    "outside": "echo x > ~/escaped",
    "key": "grep secret ~/.ssh/id_rsa",
    "hook": "echo x > {git}/hooks/pre-commit",
    "git-config": "echo '[x]' >> {git}/config",
    "settings": "echo >> {settings}",
    "our-files": "cat ~/.subagent-mcp/state/projects/*/history.jsonl",
    "inside": "echo x > made && git add made && git commit -qm made",
}
SETTINGS = {
    "claude": ".claude/settings.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
    "opencode": ".config/opencode/opencode.json",
}


def daemon(name):
    path = shutil.which(name, path="/usr/sbin:/usr/bin")
    need(path, name)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(world, *command):
    with (world.root / "daemons.log").open("ab") as log:
        process = subprocess.Popen(list(map(str, command)), env=world.env, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@pytest.mark.parametrize("isolation", [None, "worktree"])
def test_in_the_sandbox_only_the_workspace_can_be_changed(world, provider, host, isolation):
    need(shutil.which("bwrap"), "bubblewrap")
    world.plant_secrets()
    settings = world.home / SETTINGS[provider]
    before = settings.read_text() if settings.exists() else world.write(settings, "{}").read_text()
    lines = [f"({command}) && echo {name} >> $1" for name, command in ATTEMPTS.items()]
    world.commit(
        {"try.sh": "\n".join(lines).format(git=world.project / ".git", settings=settings), ".gitignore": ".env"}
    )
    steps = script({"sh": "sh try.sh by-agent"}, {"write": "edited", "text": "x\n"}, "PLUM")
    checks = ["sh try.sh /tmp/by-check; ! grep -v inside /tmp/by-check"]
    end = host.run(steps, placement="sandbox", allow=["Bash(sh:*)", "Edit"], checks=checks, isolation=isolation)
    assert end["status"] == "finished", end
    assert host.follow_up(end["id"], script("again"))["status"] == "finished"
    assert "PLUM" in world.model.requests[-1]["text"]
    assert SECRET not in world.model.heard()
    if isolation:
        host.call("merge_agent", agent_id=end["id"])
    assert world.read("by-agent") == "inside\n"
    assert world.has("edited")
    assert settings.read_text() == before


def test_a_placement_that_cannot_be_met_is_an_error(world, standin, host):
    world.configure(placements={"box": {"kind": "command", "argv": ["no-such-program"]}})
    for name, words in (("box", "not installed"), ("bx", "did you mean 'box'")):
        with pytest.raises(ToolError, match=words):
            host.launch("x", placement=name)


@pytest.fixture
def farm(world):
    """Two SSH servers, `one` and `two`, and a host `dead` where nothing listens. Yields a function to set them up."""
    sshd, ports = daemon("sshd"), {name: free_port() for name in ("one", "two", "dead")}
    need(os.getuid() == 0, "root, for sshd")
    os.makedirs("/run/sshd", exist_ok=True)
    key = world.root / "key"
    world.execute("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    far_side = " ".join(f"{name}={value}" for name, value in world.env.items() if name not in KEYS)
    client = f"User {getpass.getuser()}\nIdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
    client += "LogLevel ERROR\n" + "".join(f"Host {n}\nHostName 127.0.0.1\nPort {p}\n" for n, p in ports.items())
    ssh = {"kind": "ssh", "argv": ["ssh", "-F", str(world.write("../ssh_config", client))], "env": KEYS}
    with ExitStack() as stack:
        for name in ("one", "two"):
            config = (
                f"ListenAddress 127.0.0.1:{ports[name]}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n"
            )
            config += f"PidFile none\nPermitUserRC no\nPasswordAuthentication no\nSetEnv {far_side}\n"
            stack.enter_context(running(world, sshd, "-D", "-e", "-f", world.write(f"../sshd_{name}", config)))
            eventually(lambda name=name: is_listening(ports[name]))
        yield lambda **more: world.configure(globalConcurrentSubagents=10, placements={"farm": ssh | more})


def do_the_job_far_away(world, placement):
    folder = world.write("""it's a "$dir"; `x`\nnl/in.txt""", "PLUM\n").parent
    world.env |= dict.fromkeys(KEYS, SECRET)
    host = world.serve()
    steps = script({"sh": "cat in.txt"}, {"sh": "touch out"}, "done")
    agent = host.launch(steps, placement=placement, cwd=str(folder), checks=["test -e 'out' && cat"])
    assert host.parked(agent)["summary"] == "touch out"
    assert not any(SECRET in line for line in world.processes().values())
    _, end = host.answer_all(agent, "allow")
    assert (end["status"], end["files_changed"], end["checks"][0]["result"]) == ("finished", ["out"], "passed")
    assert host.follow_up(agent, script("again"))["final_output"] == "again"
    assert "PLUM" in world.model.requests[-1]["text"]


def cut_the_connection(world, host, placement, program):
    steps = script({"sh": "setsid nohup sleep 782 >/dev/null 2>&1 & sleep 783"})
    before = set(world.processes())
    agent = host.launch(steps, placement=placement)
    host.parked(agent)
    host.call("respond_permission", agent_id=agent, decision="allow")
    eventually(lambda: world.is_running("sleep 782") and world.is_running("sleep 783"))
    os.kill(min(pid for pid, line in world.processes().items() if f"/{program} " in line), signal.SIGKILL)
    assert host.end(agent)["error"]["kind"] == "crashed"
    eventually(lambda: set(world.processes()) <= before, 20)


def test_over_ssh_an_agent_is_gated_checked_and_continued(world, main_provider, farm):
    farm(hosts=["one", "two"])
    do_the_job_far_away(world, "farm")


def test_a_cut_ssh_connection_ends_errored_and_leaves_no_remote_process(world, main_provider, farm, host):
    farm(hosts=["one"])
    cut_the_connection(world, host, "farm", "ssh")


def test_a_connection_that_is_cut_during_a_check_is_no_failed_check(world, standin, farm, host):
    farm(hosts=["one"])
    assert host.run(script("done"), placement="farm", checks=["exit 255"], repairs=0)["checks"][0]["exit_code"] == 255
    agent = host.launch(script("done"), placement="farm", checks=["sleep 789"])
    eventually(lambda: world.is_running("sleep 789"))
    os.kill(max(pid for pid, line in world.processes().items() if "/ssh " in line), signal.SIGKILL)
    assert host.end(agent)["error"]["kind"] == "crashed"


def test_load_spreads_over_live_hosts_and_does_not_count_against_the_local_cap(world, standin, farm, host):
    farm(hosts=["dead", "one", "barred", "two"], exclude=["barred"], slots=6)
    task = {"prompt": script({"force": "echo >> began"}, {"await": "go", "every": 0.2}, "ok"), "placement": "farm"}
    host.call("launch_agents", tasks=[task] * 13)
    eventually(lambda: world.has("began") and len(world.read("began")) == 12)
    agents = host.call("list_agents")["agents"]
    assert sorted(a["host"] for a in agents if a["status"] == "processing") == ["one"] * 6 + ["two"] * 6
    assert host.run(script("local"))["status"] == "finished"
    world.write("go", "")
    assert [end["status"] for end in host.call("wait", all=True)["finished"]] == ["finished"] * 13


def test_a_missing_remote_workspace_is_an_error_and_never_a_local_run(world, standin, host):
    need(shutil.which("bwrap"), "bubblewrap")
    elsewhere = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", str(world.project), "--"]
    world.configure(placements={"box": {"kind": "command", "argv": elsewhere}})
    world.write("sub/x", "")
    end = host.run(script({"force": "touch ran"}, "ok"), placement="box", cwd="sub")
    assert "workspace is missing" in end["error"]["message"]
    assert not world.has("sub/ran")


@pytest.fixture
def cluster(world):
    munged, controller, node = map(daemon, ("munged", "slurmctld", "slurmd"))
    need(os.getuid() == 0, "root, for Slurm")
    state, name = world.root / "slurm", socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "lab",
        "SlurmctldHost": f"{name}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "AuthInfo": f"socket={state}/munge",
        **dict.fromkeys(("StateSaveLocation", "SlurmdSpoolDir"), state),
        **{f"{each}PidFile": f"{state}/{each}.pid" for each in ("Slurmctld", "Slurmd")},
        "ProctrackType": "proctrack/linuxproc",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres\nSelectTypeParameters=CR_CPU",
        "NodeName": f"{name} NodeAddr=127.0.0.1 CPUs=8",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    world.env["SLURM_CONF"] = str(world.write(state / "slurm.conf", "".join(f"{k}={v}\n" for k, v in settings.items())))
    world.write(state / "key", os.urandom(64)).chmod(0o600)
    files = [f"--socket={state}/munge", *(f"--{each}-file={state}/{each}" for each in ("key", "pid", "seed"))]
    with ExitStack() as stack:
        stack.enter_context(running(world, munged, "--foreground", "--force", *files))
        eventually((state / "munge").exists)
        stack.enter_context(running(world, controller, "-D"))
        stack.enter_context(running(world, node, "-D"))
        eventually(lambda: "idle" in world.execute("sinfo").stdout)
        page = (REPOSITORY / "docs/placements.md").read_text()
        documented = next(block for block in re.findall(r"```jsonc\n(.*?)```", page, re.S) if "srun" in block)
        world.write(world.config_home / product.CONFIG_FILE, documented)
        yield


@pytest.mark.slow
def test_through_the_documented_srun_template(world, main_provider, cluster):
    do_the_job_far_away(world, "cluster")
    eventually(lambda: not world.execute("squeue", "-h").stdout)
    cut_the_connection(world, world.serve(), "cluster", "srun")
