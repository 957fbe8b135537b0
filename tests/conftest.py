import os
import shutil

import pytest
from lab.world import CLIS, PROVIDERS, World


def need(condition, what):
    """Skip for want of a real component, except in CI, where that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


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
def host(world):
    return world.serve()


@pytest.fixture
def inside(world, monkeypatch):
    """Puts this very process in the world, for tests that call the module directly."""
    for name in list(os.environ):
        if not name.startswith("PYTEST") and name != "CI":
            monkeypatch.delenv(name)
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(world.project)
