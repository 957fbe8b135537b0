"""Megabytes of text from and to agents."""

import pytest
from lab.client import eventually, only_end
from lab.model import script

import subagent_mcp as product


@pytest.mark.parametrize("name", ["claude", "codex", "opencode"])  # Gemini CLI stops a model that repeats itself
def test_a_three_megabyte_answer_comes_back_whole(world, install, name, host):
    install(name)
    end = host.run(script({"say": 'é"😀\n' * 4, "times": 100_000, "then": "THE END"}))
    assert end["next_offset"] == len(end["final_output"].encode())
    host.close()
    assert world.serve().whole(end["id"], "output") == 'é"😀\n' * 400_000 + "THE END"


def test_a_huge_write_is_shown_and_made(world, main_provider, host):
    text = "漢字😀" * 20 + "\n"
    agent = host.launch(script({"write": "big.txt", "text": text, "times": 6_000}, "done"))
    assert text in host.parked(agent)["summary"]
    end = only_end(host.call("respond_permission", agent_id=agent, decision="allow", wait_s=60))
    assert end["status"] == "finished"
    assert world.read("big.txt") == text * 6_000


def test_a_huge_command_is_denied_or_without_a_sandbox_parks(standin, host):
    steps = script({"sh": "echo " + "é" * 2**20}, "done")
    assert "longer than" in host.run(steps)["denied"][0]
    assert "longer than" in host.parked(host.launch(steps, sandbox="off"))["why"]


def test_a_huge_message_to_codex_is_known_to_have_been_read(world, install, host):
    install("codex")
    agent = host.launch(script({"hold": "first"}, "one"))
    eventually(lambda: world.model.held)
    host.call("send_message", agent_id=agent, message="漢" * 400_000 + script({"sh": "npm ci"}, "two"))
    world.model.release("first")
    host.parked(agent)
    host.call("kill_agent", agent_id=agent)
    assert "undelivered" not in host.end(agent)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda text: text.replace("line 50000\n", "new\nline 50000\n"), "+new"),
        (lambda text: text.replace("line 50000\n", ""), "-line 50000"),
        (lambda text: text.replace("line 7\n", "line é7\n"), "-line 7\n+line é7"),
        (lambda text: text + "end\n", "+end"),
        (lambda text: text, ""),
        (lambda text: text.replace("line 5\n", "new\nline 5\n").replace("line 1500\n", "far\n"), "+new\n…"),
    ],
)
def test_the_preview_of_an_edit_to_a_long_file_shows_the_change_and_no_other(change, shown):
    text = "".join(f"line {n}\n" for n in range(200_000))
    assert product.short_diff(text, change(text)) == shown


def test_a_preview_that_starts_inside_a_long_line_splits_no_character():
    assert product.short_diff("漢" * 300 + "a", "漢" * 300 + "b") == f"-{'漢' * 66}a\n+{'漢' * 66}b"
