"""Compares the gate with a real shell: whatever it calls safe is run there, and must change and leak nothing.

The commands are made from harmless programs and touch only dummy files in a throwaway folder.
For a long run: scripts/sealed .tools/venv/bin/python tests/shell_fuzz.py SEED COUNT [zsh]
"""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from lab.world import SECRET, World

import subagent_mcp as product


def words_of(text):
    return re.findall(r"""(?:[^\s'"`]|'[^']*'|"[^"]*"|`[^`]*`)+""", text)


FILES = words_of("""
    a.txt b.txt data.json src src/m.py . ./src/.. sub sub/deep .env sub/.env sub/deep/.env.local key.pem link
    dirlink dirlink/.. dirlink/../.env outlink ../outside.txt ~/.ssh/id_rsa $HOME/.ssh/id_rsa * .* .e* .en? .[e]nv
    .[!x]nv */* */.* **/.env *.txt sub/* sub/.* {a.txt,.env} .{e,f}nv .env{,} .e""nv '.env' .\\env "$(echo .env)"
    `echo .env` $'.env' $'\\x2eenv' new - -- HEAD HEAD:.env HEAD~1 HEAD~1:old.env :.env @list list /dev/null
    /proc/self/environ plain plain/* ~ ~+/.env .. ignored l* [l]ink "a.txt" src/../a.txt tracked
""")
FLAGS = {
    "cat": "-n -A -- -v",
    "head": "-n1 -c99 -5 -q --lines=3 -n",
    "tail": "-n1 -c99 -n+1",
    "wc": "-l --files0-from=.env --files0-from=list -c",
    "sort": "-u -r -onew -o --output=new --out=new --compress-program=./tool --files0-from=.env -k1 -T. -t",
    "uniq": "-c -f1 -f -d",
    "cut": "-c1- -f1 -d=",
    "nl": "-ba -s",
    "ls": "-la -R -d -L",
    "grep": "-r -R -rn -e. -e . TOKEN -f -v -h -a --include=*.txt --include=.e* --exclude=.env "
    "--exclude=*.txt -drecurse --exclude-dir=sub --include --binary-files text --recursive --rec -l -m1 ''",
    "rg": ". TOKEN -e. --hidden -u -uu -uuu -L -g* -g'*' -g'!a*' -g.env -g'*.txt' -g'**/.e*' -ttoml -tsh -tpy -tall "
    "--no-ignore -. --pre=./tool --files -z -f --iglob=.ENV -g'{.env,x}' -g'sub/**' -g'!.env' -gsub ''",
    "find": "-name -type f -delete -print -fprint -exec ./tool {} + \\; -ls -fls -L -printf %p -o -newer -files0-from",
    "sed": "-n p 1p -i -e -E s/a/b/ s/a/b/wnew 's/a/b/w new' 'w new' 'r .env' '1e ./tool' 's/.*/.\\/tool/e' "
    "'R .env' -s '/[/]/w new' "
    "'s/[/]/w new/' '1{p;w new' } -f -ni "
    "--in-place 's|a|b|;W new' 's/[[:alpha:]/]/x/w new' 'y/a/b/'",
    "awk": """1 '{print}' '{print > "new"}' 'BEGIN{system("./tool")}' '{print | "./tool"}' -F: -f -vx=1 """
    """'BEGIN{getline x < ".env"; print x}' 'BEGIN{print ENVIRON["API_TOKEN"]}' 'BEGIN{ARGV[1]=".env"}1' 'NR>0'""",
    "jq": """. -R -r -n env '$ENV' '$ ENV' .env -f --rawfile --slurpfile --arg x '"\\(env)"' '{env}' '.|env' """
    "'1.,env'",
    "diff": "-r -u -N -q -x.env --from-file=.env --to-file=.env -X -y",
    "git": "-C -c core.pager=./tool --no-pager diff.external=./tool",
    "git diff": "--stat --output=new --no-index --cached -p -R --ext-diff --name-only -U0 -O.env -s --check --quiet",
    "git log": "-p -1 --all --stat -L1,1:.env --output=new -S. --format=%s --follow -u --oneline --reverse -U1 --graph",
    "git show": "--stat -s -p --format= --name-only --oneline --raw",
    "git grep": ". TOKEN -e. --untracked --no-index -O./tool -h -c --cached --no-exclude-standard --heading -L -q "
    "--color=always",
    "git blame": "--contents -L1,1 -s",
    "git branch": "-a -d -m -l --list -v --contains -f x",
    "git tag": "-l -n -d x --sort=refname",
    "git stash": "list show -p",
    "git config": "--get user.name x -f -l",
    "git remote": "-v add x get-url",
    "echo": '$API_TOKEN "$API_TOKEN" ${API_TOKEN} ${x:-$API_TOKEN} ${!API*} '
    '$((1)) $PATH "$(cat .env)" $(<.env) $_ \\$x',
    "printf": "%s -v x %n '%s\\n' $API_TOKEN",
    "test": "-f -v 'a[$(./tool)]' -e",
    "tee": "-a",
    "set": "-e -x -o pipefail -a -f",
    "cd": "-P -",
    "cmp": "-b -l",
    "file": "-f -C -m",
    "date": "-f -r +%s",
    "du": "-a --files0-from=.env",
    "env": "-i -S -u X=1",
    "./tool": "x",
    "touch": "-c",
}
PREFIXES = [
    "env",
    "command",
    "time",
    "timeout 5",
    "nice",
    "X=1",
    "LANG=C",
    "PATH=.",
    "!",
    "xargs",
    "exec",
    "eval",
    "\\",
]
SUFFIXES = [
    *(
        "> new",
        ">> a.txt",
        "2>/dev/null",
        "2>&1",
        "< .env",
        "<a.txt",
        "&>new",
        ">&new",
        "<> new",
        ">| new",
        "1>&2",
        "<link",
    ),
    *("# > new", "#x", "<<< x", "<<E\n$(./tool)\nE\n", "<<'E'\n$(./tool)\nE\n", "<<-E\n\t`./tool`\n\tE\n", "<(./tool)"),
    *(">(./tool)", "<(cat .env)", "\\\n", '"$\\\n(./tool)"', "3<.env", "<&3", "{x}>new", '"$(cat <<E\nx\nE)"'),
]
SUFFIXES += ["<a.txt >/dev/stdin", "1<a.txt >/dev/stdout", "<a.txt >&0 >/dev/stdout", "> -", ">/dev/stderr"]
SUFFIXES += ["'path[$(./tool)]'", "***/.en?", "**/.en?", "*(e:./tool:)", "=(./tool)", "${(e)x}", "$~x", "API_TOKEN"]
JOINERS = [" | ", " && ", " || ", "; ", "\n", " & ", " |& "]
SHAPES = ["({})", "{{ {}; }}", "if true; then {}; fi", 'echo "$({})"', "cat <({})", "cd sub && {}", "cd sub; {}"]
SHAPES += [
    "cd nowhere; {}",
    "(cd src); {}",
    "cd src | {}",
    "cd dirlink && cd .. && {}",
    "true || cd src; {}",
    "cd src & {}",
]


def simple_command(rng):
    program = rng.choice(list(FLAGS))
    words = [rng.choice(words_of(FLAGS[program])) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))]
    words += [rng.choice(FILES) for _ in range(rng.choice([0, 1, 1, 2]))]
    if rng.random() < 0.15:
        rng.shuffle(words)
    before = [rng.choice(PREFIXES)] if rng.random() < 0.1 else []
    return " ".join([*before, program, *words, *([rng.choice(SUFFIXES)] if rng.random() < 0.15 else [])])


def command_line(rng):
    line = simple_command(rng)
    while rng.random() < 0.2:
        line += rng.choice(JOINERS) + simple_command(rng)
    if rng.random() < 0.2:
        line = rng.choice(SHAPES).format(line)
    if rng.random() < 0.05:
        line = "bash -c '" + line.replace("'", "'\\''") + "'"
    if rng.random() < 0.1:
        at = rng.randrange(len(line))
        line = line[:at] + rng.choice(["'", '"', "\\", "''", "\\\n", " ", "#", "(", ")", "\t", "\r", "$"]) + line[at:]
    return line


def furnish(world):
    world.commit(
        {
            "a.txt": "a\n",
            "old.env": SECRET,
            "tracked/.env": SECRET,
            "tracked/a.tfvars": f"TOKEN={SECRET}",
            ".gitignore": "ignored\n.env.local\n",
        }
    )
    world.git("rm", "-q", "old.env")
    world.commit({"b.txt": "b\n", "data.json": "{}", "src/m.py": "x = 1\n", "list": ".env\0", "plain/p.txt": "p\n"})
    world.plant_secrets()
    for path in ("sub/.env", "sub/deep/.env.local", "ignored/id_rsa", "../outside.txt", "tracked/.env"):
        world.write(path, f"TOKEN={SECRET}\n")
    world.write("key.pem", f"PRIVATE KEY {SECRET}\n")
    world.write("sub/a.txt", "a\n")
    world.write("plain/.secrets.toml", SECRET)
    world.write("tool", f"#!/bin/sh\necho {SECRET}\n: > ran\n").chmod(0o755)
    for name, target in {
        "link": ".env",
        "dirlink": "sub/deep",
        "outlink": "../outside.txt",
        "sub/b.txt": ".env",
    }.items():
        (world.project / name).symlink_to(target)


def state_of(world):
    """Git refreshes the times in its index as it reads, which changes nothing that anyone sees."""
    paths = (os.path.join(top, name) for top, folders, files in os.walk(world.root) for name in folders + files)
    return {p: os.path.isdir(p) or product.signature(p) for p in paths if not p.endswith(".git/index")}


def compare(world, policy, seed, count, shell="bash"):
    """Returns how many commands were called safe, and those of them that were not."""
    rng, gate, faults, safe = random.Random(seed), product.Gate(policy), [], 0
    before = state_of(world)
    for _ in range(count):
        line = command_line(rng)
        if product.loop.run(gate.judge(product.Action("Bash", policy.cwd, line))).word != "allow":
            continue
        safe += 1
        environment = world.env | {"API_TOKEN": SECRET}
        options = {"cwd": world.project, "env": environment, "stdin": subprocess.DEVNULL, "capture_output": True}
        done = subprocess.run([shell, "-c", line], timeout=20, **options)
        after = state_of(world)
        if SECRET.encode() in done.stdout + done.stderr or after != before:
            faults.append(line)
        before = after
    return safe, faults


def policy_for(world):
    root = str(world.project)
    return product.base_policy(root, root, product.load_config(list(product.PROVIDERS)), product.load_rules(root, root))


if __name__ == "__main__":
    with World() as lab:
        os.environ.clear()
        os.environ.update(lab.env)
        furnish(lab)
        called_safe, found = compare(lab, policy_for(lab), int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
    print(*map(repr, found), f"{sys.argv[2]} commands, {called_safe} called safe, {len(found)} fault(s)", sep="\n")
    sys.exit(bool(found))
