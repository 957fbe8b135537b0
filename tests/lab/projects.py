"""Real projects, each with a dirty tree and its dependencies installed."""

import shutil

from conftest import need

from .copies import contents
from .world import TOOLS

PROJECTS = TOOLS / "projects"
HOMES = {"poetry": "poetry", **dict.fromkeys(("go", "cargo", "rustc", "rustdoc"), "compilers")}


def project_tool(world, name):
    path = TOOLS / HOMES.get(name, "project-tools") / "bin" / name
    need(path.exists(), f"{name}, which scripts/test installs")
    (world.bin / name).symlink_to(path)


def succeed(world, *command, **options):
    done = world.execute(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources(folder):
    return {path: content for path, content in contents(folder).items() if "__pycache__" not in path.parts}


def python_project(world, environment):
    need(PROJECTS.exists(), "the projects that scripts/test fetches")
    shutil.copytree(PROJECTS / "python", world.project, dirs_exist_ok=True)
    world.commit({".gitignore": ".venv\n__pycache__\n*.egg-info\n"})
    world.write("README.rst", "The user's uncommitted edit.\n")
    world.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(PROJECTS / "wheels"), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    succeed(world, "python3", "-m", "venv", "--without-pip", environment)
    shutil.copytree(PROJECTS / "installed/lib", environment / "lib", dirs_exist_ok=True)
    for program in (PROJECTS / "installed/bin").iterdir():
        body = program.read_text().partition("\n")[2]
        world.write(environment / "bin" / program.name, f"#!{environment}/bin/python\n{body}").chmod(0o755)
    succeed(world, environment / "bin/python", "-m", "pip", "install", "-q", "--no-build-isolation", "-e", ".")


def npm_project(world):
    need(PROJECTS.exists(), "the projects that scripts/test fetches")
    shutil.copytree(PROJECTS / "npm", world.project, dirs_exist_ok=True, symlinks=True)
    world.commit({".gitignore": "node_modules\n"})
    world.write("packages/subarg/readme.markdown", "The user's uncommitted edit.\n")
