import os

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
