"""Coding agents' sessions with an MCP tool, a patch, screenshots, compaction and resuming."""

import itertools
import os

import pytest

from .clients import Claude, Codex
from .scripted import scripted

TASK = "Put the next train to Bern into the plan."
PATCH = """*** Begin Patch
*** Update File: plan.txt
@@
-Leave at noon.
+Leave at "14:32" \\ Zürich.
*** End Patch"""
PLAN = 'Leave at "14:32" \\ Zürich.\n'
NOTE = "left out here: it is an image, but this model reads only text"
SUMMARY = "So far, the plan has got its train."


def assert_grows(prompts):
    for earlier, later in itertools.pairwise(prompts):
        assert later.startswith(earlier), later[len(os.path.commonprefix([earlier, later])) :][:500]


def finish_with_codex(model, codex, steps):
    steps = [
        *steps,
        model.call("mcp__trains__screenshot"),
        model.call("view_image", path=str(codex.picture)),
    ]
    with model.answering(*steps, "Done.") as first:
        assert "Done." in codex.ask(TASK)
    assert (codex.project / "plan.txt").read_text() == PLAN
    assert "to Bern leaves at 14:32" in first[-1] and first[-1].count(NOTE) == 2

    with model.answering("It is navy.") as resumed:
        assert "It is navy." in codex.ask("And the board?", resumes=True)
    assert_grows(first + resumed)

    with model.answering(SUMMARY, "Still here.") as compacted:
        limit = "--config=model_auto_compact_token_limit=1000"
        assert "Still here." in codex.ask("Go on.", limit, resumes=True)
    assert SUMMARY in compacted[1] and NOTE not in compacted[1]


def test_codex(model, tmp_path):
    command = f"apply_patch <<'END'\n{PATCH}\nEND"
    steps = [
        "I look it up. " + model.call("mcp__trains__next_train", city="Bern"),
        model.call("exec_command", cmd=command),
    ]
    finish_with_codex(model, Codex(tmp_path, model.node.url), steps)


def test_codex_with_the_tools_that_it_gives_its_own_models(model, tmp_path):
    steps = [
        model.call("tool_search", query="trains next_train screenshot"),
        model.call("mcp__trains__next_train", city="Bern"),
        model.call("apply_patch", input=PATCH),
    ]
    finish_with_codex(model, Codex(tmp_path, model.node.url, "gpt-5.5"), steps)


def test_claude_code(model, tmp_path):
    claude = Claude(tmp_path, model.node.url)
    plan = str(claude.project / "plan.txt")
    steps = [
        model.call("ToolSearch", query="select:mcp__trains__next_train,mcp__trains__screenshot"),
        "I look it up. " + model.call("mcp__trains__next_train", city="Bern"),
        model.call("Read", file_path=plan),
        model.call("Edit", file_path=plan, old_string="Leave at noon.", new_string=PLAN.strip()),
        model.call("mcp__trains__screenshot"),
        model.call("Read", file_path=str(claude.picture)),
    ]
    with model.answering(*steps, "Done.") as first:
        assert "Done." in claude.ask(TASK)
    assert (claude.project / "plan.txt").read_text() == PLAN
    assert "to Bern leaves at 14:32" in first[-1] and first[-1].count(NOTE) == 2
    assert "billing-header" not in first[0]

    with model.answering("It is navy.") as resumed:
        assert "It is navy." in claude.ask("And the board?", resumes=True)
    assert_grows(first + resumed)

    with model.answering(f"<summary>{SUMMARY}</summary>", "Still here.") as compacted:
        claude.ask("/compact", resumes=True)
        assert "Still here." in claude.ask("Go on.", resumes=True)
    assert SUMMARY in compacted[1] and NOTE not in compacted[1]


def test_a_subagent_of_claude_code_finds_its_own_model(model, tmp_path):
    task = {"description": "Look", "prompt": "Find the plan.", "subagent_type": "Explore"}
    delegation = model.call("Agent", **task, model="haiku", run_in_background=False)
    with model.answering(delegation, "It is plan.txt.", "Done.") as prompts:
        assert "Done." in Claude(tmp_path, model.node.url).ask(TASK)
    assert "It is plan.txt." in prompts[2]


@pytest.mark.parametrize("kind", [Codex, Claude])
def test_a_conversation_goes_on_after_the_user_has_attached_an_image(kind, tmp_path):
    with scripted(tmp_path, "granite") as model, model.answering("Yes.", "Well."):
        client = kind(tmp_path, model.node.url)
        if kind is Codex:
            client.ask(TASK)
            refused = client.attempt(
                "exec", "resume", "--last", f"--image={client.picture}", "--", "See"
            )
            assert "reads only text" in refused.stderr
        else:
            # Claude Code drops the image and asks again by itself.
            client.ask("See @board.png")
        assert "Well." in client.ask("Never mind.", resumes=True)
        assert list(model.refusals().values()) == [1]


def test_claude_code_compacts_a_conversation_that_outgrows_the_context(tmp_path):
    with scripted(tmp_path, "granite", context_tokens=32_768) as model:
        claude = Claude(tmp_path, model.node.url)
        for turn in range(5):
            assert "Unasked." in claude.ask(f"{turn} 7 " * 1500, resumes=turn > 0)
        assert list(model.refusals()) == ["/v1/messages 400"]
