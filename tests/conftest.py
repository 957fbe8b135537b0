import os
import re
import shutil
from functools import partial

import pytest
from lab.terminal import Terminal
from lab.world import CLIS, PROVIDERS, REPOSITORY, TOOLS, World


def need(condition, what):
    """Skip for want of a real component, except in CI, where that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def pytest_collection_modifyitems(items):
    """These variants are left to --slow: the CLIs that start slowly, the other toolchains, the other machines."""
    variants = r"\[.*\b(gemini|opencode|go|cargo|rust|jest|as a user|no mounts|user(?=[]-]))\b"
    for item in items:
        if re.search(variants, item.name) and not item.get_closest_marker("everyday"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def world():
    with World() as world:
        yield world
        for client in world.clients:
            client.close()
        assert "Traceback" not in (world.errors.read_text() if world.errors.exists() else "")


@pytest.fixture
def install(world):
    def install(*providers):
        for provider in providers:
            need((CLIS / provider).exists(), f"the {provider} CLI, which scripts/test installs")
            world.install(provider)

    return install


@pytest.fixture(params=PROVIDERS)
def provider(request, install):
    """Each of the four real CLIs in turn, as the only one installed."""
    install(request.param)
    return request.param


@pytest.fixture(params=PROVIDERS[:2])
def main_provider(request, install):
    install(request.param)
    return request.param


def pinned_and_oldest(providers):
    oldest = (pytest.param((name, "oldest"), id=f"oldest {name}", marks=pytest.mark.slow) for name in providers)
    return [*(pytest.param((name, "clis"), id=name) for name in providers), *oldest]


def install_version(world, name, folder):
    clis = TOOLS / folder / "node_modules/.bin"
    need(clis.exists(), f"{clis}, which scripts/test --slow installs")
    world.install(name, clis)
    return name


@pytest.fixture(params=pinned_and_oldest(PROVIDERS))
def any_version(request, world):
    """For tests of the gate: like `provider`, and also in the oldest version that is accepted."""
    return install_version(world, *request.param)


@pytest.fixture(params=pinned_and_oldest(PROVIDERS[:2]))
def any_main_version(request, world):
    return install_version(world, *request.param)


@pytest.fixture
def both(install):
    install("claude", "codex")


@pytest.fixture
def standin(world):
    world.install("standin")


@pytest.fixture
def as_user(world):
    """Makes the product run as a user who is not root, and who may or may not make namespaces."""

    def as_user(*, may_mount=True):
        need(shutil.which("bwrap"), "bubblewrap")
        limits = [] if may_mount else ["--disable-userns"]
        user = ["--unshare-user", *limits, "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"]
        world.command = ["bwrap", *user, "--dev-bind", "/", "/", "--die-with-parent", *world.command]

    return as_user


@pytest.fixture(params=["mounts", "mounts as a user", "no mounts"])
def machine(request, as_user):
    if request.param != "mounts":
        as_user(may_mount=request.param != "no mounts")
    return request.param


@pytest.fixture
def old_release(world, standin):
    """Runs a command of version 0.2.0, from this repository's history."""
    source = world.execute("git", "-c", "safe.directory=*", "show", "81d361c:subagent_mcp.py", cwd=REPOSITORY).stdout
    need(source, "the repository's history")
    world.write("../old/subagent_mcp.py", source)
    start = world.write("../old/start.py", world.read("../start.py").replace(str(REPOSITORY), str(world.root / "old")))
    run = partial(world.execute, world.command[0], start)
    run.command = [world.command[0], start]
    return run


@pytest.fixture
def host(world):
    return world.serve()


@pytest.fixture
def terminal(world):
    """Starts one of our commands, or another program, in tmux."""
    need(shutil.which("tmux"), "tmux")
    opened = []

    def start(*words, columns=80, program=None):
        opened.append(Terminal(world, [*(program or world.command), *map(str, words)], columns))
        return opened[-1]

    yield start
    for each in opened:
        each.close()


@pytest.fixture
def inside(world, monkeypatch):
    """Puts this very process in the world, for tests that call the module directly."""
    for name in list(os.environ):
        if not name.startswith("PYTEST") and name != "CI":
            monkeypatch.delenv(name)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(world.project)
