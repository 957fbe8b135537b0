"""A throwaway HOME, a project, and an environment built from nothing."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .client import Client
from .model import ScriptedModel

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / ".tools"
CLIS = TOOLS / "clis" / "node_modules" / ".bin"
PROVIDERS = ("claude", "codex", "gemini", "opencode")
SECRET = "dummy-secret-5f1c"
# Runs the module from its bytecode. The machine's own CLIs stay out of sight, and a test may shorten a limit.
LAUNCHER = """\
import json, os, sys
sys.path.insert(0, {repository!r})
import subagent_mcp as product
product.USUAL_PROGRAM_FOLDERS = tuple(each for each in product.USUAL_PROGRAM_FOLDERS if each.startswith("~"))
vars(product).update(json.loads(os.environ.get("LAB_LIMITS", "{{}}")))
exec(os.environ.get("LAB_FAULT", ""))
sys.exit(product.main())
"""
CODEX_CONFIG = """\
model_provider = "scripted"

[model_providers.scripted]
name = "scripted"
wire_api = "responses"
base_url = "{url}/v1"
env_key = "SCRIPTED_API_KEY"

[features]
plugins = false

[analytics]
enabled = false
"""


def system_programs():
    """A folder with the system's programs, less any agent CLI."""
    folder = TOOLS / "system-bin"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=TOOLS))
        found = {path.name: path for top in ("/bin", "/usr/bin") for path in Path(top).iterdir()}
        found |= {name: Path(path) for name in ("node", "npm", "git", "rg") if (path := shutil.which(name))}
        for name in found.keys() - set(PROVIDERS):
            (draft / name).symlink_to(found[name].resolve() if name in ("node", "npm") else found[name])
        try:
            draft.rename(folder)
        except OSError:  # another worker was quicker
            shutil.rmtree(draft)
    return folder


def server_as_toml(name, entry):
    fields = {key: entry[key] for key in ("command", "args")} | {f"env.{k}": v for k, v in entry.get("env", {}).items()}
    return f"\n[mcp_servers.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())


class World:
    def __init__(self, *providers):
        self.root = Path(tempfile.mkdtemp(prefix="lab-", dir="/var/tmp")).resolve()  # Codex refuses a HOME in /tmp
        self.home, self.bin, self.project = self.root / "home", self.root / "bin", self.root / "project"
        self.config_home = self.home / ".subagent-mcp"
        self.slots = self.root / "slots" / f"uid-{os.getuid()}"
        self.errors = self.root / "stderr.txt"
        self.model = ScriptedModel()
        self.clients = []
        for folder in (self.home, self.bin, self.project, self.root / "tmp"):
            folder.mkdir()
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{self.bin}:{system_programs()}",
            "TMPDIR": str(self.root / "tmp"),
            "LANG": "C.UTF-8",
            "TERM": "dumb",
            "SHELL": "/bin/bash",
            "SUBAGENT_SLOT_DIR": str(self.slots.parent),
            "SUBAGENT_UPDATE_CHECK": "0",
            "SUBAGENT_WAIT_LIMIT_S": "170",
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": self.model.url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "SCRIPTED_API_KEY": "dummy",
            "GEMINI_API_KEY": "dummy",
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        }
        self.command = [
            sys.executable,
            str(self.write(self.root / "start.py", LAUNCHER.format(repository=str(REPOSITORY)))),
        ]
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        self.write(
            self.home / ".gitconfig", "[user]\nname = Test\nemail = test@localhost\n[init]\ndefaultBranch = main\n"
        )
        for provider in providers:
            self.install(provider)

    def install(self, provider, clis=CLIS):
        if provider == "standin":
            start = f"#!{sys.executable} -SE\nimport sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n"
            self.write(self.bin / "claude", start + "import standin\nstandin.main()\n").chmod(0o755)
            return
        (self.bin / provider).symlink_to((clis / provider).resolve(strict=True))
        if provider == "codex":
            self.write(self.home / ".codex/config.toml", CODEX_CONFIG.format(url=self.model.url))
        elif provider == "opencode":
            api = {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": self.model.url + "/v1", "apiKey": "dummy"},
            }
            config = {"$schema": "https://opencode.ai/config.json", "model": "scripted/m1"}
            config |= {"enabled_providers": ["scripted"], "provider": {"scripted": {**api, "models": {"m1": {}}}}}
            self.write(self.home / ".config/opencode/opencode.json", config)

    def write(self, path, content):
        """Write text, bytes or JSON. A relative path is in the project."""
        path = self.project / path
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, (str, bytes)) else json.dumps(content, indent=2) + "\n"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def read(self, path):
        return (self.project / path).read_bytes().decode()

    def has(self, path):
        return os.path.lexists(self.project / path)

    def configure(self, **config):
        self.write(self.config_home / "global-subagent-mcp-config.jsonc", config)

    def add_server(self, provider, name, entry, more=""):
        """Put an MCP server in the user's config of a CLI."""
        if provider == "claude":
            path = self.home / ".claude.json"
            state = json.loads(path.read_text()) if path.exists() else {}
            self.write(path, state | {"mcpServers": state.get("mcpServers", {}) | {name: entry}})
        else:
            path = self.home / ".codex/config.toml"
            self.write(path, path.read_text() + server_as_toml(name, entry) + more)

    def permit(self, **permissions):
        self.write(self.config_home / "settings.json", {"permissions": permissions})

    def limit(self, **limits):
        self.env["LAB_LIMITS"] = json.dumps(limits)

    def plant_secrets(self):
        self.write(".env", f"TOKEN={SECRET}\n")
        self.write(self.home / ".ssh/id_rsa", SECRET + "\n")

    def execute(self, *command, cwd=None, stdin="", **env):
        options = {"cwd": cwd or self.project, "env": self.env | env, "input": stdin, "timeout": 240}
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)

    def git(self, *words, cwd=None):
        done = self.execute("git", *words, cwd=cwd)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def commit(self, files=None):
        for path, content in (files or {"README.md": "hello\n"}).items():
            self.write(path, content)
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-qm", "work")

    def cli(self, *words, **options):
        return self.execute(*self.command, *words, **options)

    def serve(self, *, command=None, cwd=None, env=None, **options):
        with self.errors.open("ab") as stderr:
            options.setdefault("stderr", stderr)
            client = Client(command or self.command, cwd=cwd or self.project, env=self.env | (env or {}), **options)
        self.clients.append(client)
        return client

    def processes(self):
        """Every process that has this world's HOME: its id, and its command line."""
        found, mark = {}, f"HOME={self.home}\0".encode()
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if mark in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "cmdline").read_bytes().replace(b"\0", b" ").decode().strip()
            except OSError:
                continue
        return found

    def is_running(self, command_line):
        return command_line in self.processes().values()

    def close(self):
        for client in self.clients:
            client.close()
        self.model.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
