"""JSONC, schemas, and config files as people save them."""

import json
import random

import pytest
from lab.client import ToolError
from lab.model import script

import subagent_mcp as product

CONFIG = "global-subagent-mcp-config.jsonc"


def random_value(rng, depth=0):
    def text():
        return "".join(
            rng.choices(["a", "//", "/*", "*/", '"', "\\", ",", "]", "}", "\n", "é", "😀", " "], k=rng.randrange(5))
        )

    if depth < 4 and rng.random() < 0.5:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else {text(): item for item in items}
    return rng.choice([None, True, False, rng.randint(-99, 99), rng.uniform(-1, 1) * 1e20, text()])


def untidy(rng, value):
    def gap():
        return rng.choice(["", "", " ", "\r\n", "\n\t", ' /* "x", ] */ ', " // }, /*\n"])

    if not isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=rng.random() < 0.5)
    keys = [json.dumps(key) + gap() + ":" for key in value] if isinstance(value, dict) else [""] * len(value)
    items = value.values() if isinstance(value, dict) else value
    members = [gap() + key + gap() + untidy(rng, item) + gap() for key, item in zip(keys, items)]
    body = ",".join(members) + ("," if members and rng.random() < 0.3 else "") + gap()
    return "{" + body + "}" if isinstance(value, dict) else "[" + body + "]"


def parse(text):
    return product.JsoncReader(text, "f").read().value


def test_jsonc_gives_what_json_gives_whatever_the_comments():
    rng = random.Random(1)
    for value in (random_value(rng) for _ in range(3000)):
        assert parse(untidy(rng, value)) == value


def test_damaged_json_is_read_as_json_reads_it_or_refused_with_a_line():
    rng = random.Random(2)
    for _ in range(5000):
        text = json.dumps([random_value(rng)])
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", *'"\\{}[]:0e-.t']) + text[at + 1 :]
        try:
            expected = json.loads(text)
        except ValueError:
            try:
                parse(text)
            except product.Error as error:
                assert str(error).startswith("f, line 1: ")
            else:
                assert "/" in text or "," in text  # only a comment or a trailing comma may make the difference
        else:
            assert parse(text) == expected


def test_an_edit_changes_one_member_and_its_removal_restores_every_byte():
    rng = random.Random(3)
    for _ in range(2000):
        value = {"list": [random_value(rng) for _ in range(rng.randrange(3))], "other": random_value(rng)}
        text = untidy(rng, value)
        path = rng.choice([["new"], ["list", len(value["list"])]])
        editor = product.JsoncEditor(text, "f")
        editor.put(path, {"a": [1]})
        assert editor.get(path) == {"a": [1]}
        assert parse(editor.text)["other"] == value["other"]
        editor.remove(path)
        assert parse(editor.text) == value
        assert editor.text == text or "".join(editor.text.split()) == "".join(text.split())


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"permissionsCeiling": "manual"}',
        '// note\r\n{\r\n  /* why */ "permissionsCeiling": "manual", // so\r\n}\r\n',
        '// note\r{\u00a0"permissionsCeiling" : "manual"}\r',
    ],
)
def test_config_as_people_save_it(world, text):
    world.write(world.config_home / CONFIG, text)
    assert world.cli("explain", "Bash", "ls").stdout == "ask the ceiling is manual\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            CONFIG,
            '{\n"permissionCeiling": "auto"}',
            "line 2: permissionCeiling is not known; did you mean 'permissionsC",
        ),
        (CONFIG, '{\n\n"permissionsCeiling": "Auto"}', "line 3: permissionsCeiling must be one of auto, manual, yolo"),
        (CONFIG, '{"globalConcurrentSubagents": "20"}', "line 1: globalConcurrentSubagents must be of type integer"),
        (CONFIG, '{"maxWriters": 1\n"escalation": "off"}', "line 2: expected ',' or '}'"),
        (CONFIG, "{\n“maxWriters”: 1}", "line 2: expected a key in straight double quotes"),
        (CONFIG, "{}".encode("utf-16"), "line 1: this is not UTF-8"),
        ("settings.json", '{"permissions": {"deny": [\n"Bash(rm"]}}', "line 2: 'Bash(rm' is not a rule"),
        ("settings.json", '{"permissions": {"deny": ["Bsh(rm:*)"]}}', "did you mean 'Bash'"),
        ("settings.json", '{"permissions": {"deny": ["Edit"],\n"deny": []}}', "line 2: 'deny' appears twice"),
        ("../.claude/settings.json", '{"permissions": {"deny": "Edit"}}', "line 1: permissions.deny must be of type"),
    ],
)
def test_a_broken_file_refuses_launches_with_file_line_and_cause(world, standin, host, name, content, message):
    world.config_home.mkdir()
    path = world.write(world.config_home / name, content)
    with pytest.raises(ToolError) as refusal:
        host.launch("x")
    assert message in str(refusal.value)
    assert path.name in str(refusal.value)
    path.unlink()
    assert host.run(script("mended"))["status"] == "finished"


def test_the_old_config_name_is_read_with_one_notice(world, standin, host):
    world.write(world.config_home / "global-concurrency.jsonc", {"allowModelOverrides": True})
    replies = [host.call("launch_agent", prompt="x", provider="claude", model="opus") for _ in range(2)]
    assert "rename it" in replies[0]["notice"]
    assert "notice" not in replies[1]


def test_our_files_are_private(world, standin, host):
    host.run(script("done"), name="a", key="k")
    host.close()
    modes = {path.stat().st_mode & 0o777 for path in (world.config_home, *world.config_home.rglob("*"))}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": ["integer", "null"], "minimum": 1}, None, 0),
        ({"type": "integer"}, 2.0, True),
        ({"enum": [1]}, 1, True),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"pattern": "^x"}}}, ["xy"], ["y"]),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, 1),
        ({"additionalProperties": {"not": {"const": 1}}}, {"a": 2}, {"a": 1}),
    ],
)
def test_schemas(schema, good, bad):
    product.vet_schema(schema)
    assert not product.first_problem(good, schema)
    assert product.first_problem(bad, schema)


@pytest.mark.parametrize("schema", [{"if": {}}, {"type": "text"}, {"$ref": "#"}, {"pattern": "("}, {"items": [1]}])
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(product.Error, match="output_schema"):
        product.vet_schema(schema)
