"""Codex CLI and Claude Code, with the settings of docs/agents.md and a home of their own."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

from PIL import Image

TRAINS = Path(__file__).parent / "trains.py"
# Granite reads Claude Code's first prompt for several minutes.
LIMIT_SECONDS = 1800


class Client:
    package: str
    program: str

    def __init__(self, folder: Path, url: str) -> None:
        self.home, self.project, self.url = folder / "home", folder / "project", url
        for path in (self.home, self.project):
            path.mkdir()
        self.picture = self.project / "board.png"
        Image.new("RGB", (64, 48), "navy").save(self.picture)
        (self.project / "plan.txt").write_text("Leave at noon.\n")
        subprocess.run(["git", "init", "-q", self.project], check=True)
        self.env = {"HOME": str(self.home), "PATH": os.environ["PATH"]}

    def attempt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        program = str(importlib.metadata.distribution(self.package).locate_file(self.program))
        return subprocess.run(
            [program, *arguments],
            cwd=self.project,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=LIMIT_SECONDS,
        )

    def run(self, *arguments: str) -> str:
        result = self.attempt(*arguments)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
        return result.stdout


class Codex(Client):
    package, program = "openai-codex-cli-bin", "codex_cli_bin/bin/codex"

    def __init__(self, folder: Path, url: str, model: str = "m") -> None:
        super().__init__(folder, url)
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(f"""
            model = "{model}"
            model_provider = "trackyard"
            model_context_window = 131072

            [model_providers.trackyard]
            name = "Trackyard"
            base_url = "{url}/v1"

            [mcp_servers.trains]
            command = "{sys.executable}"
            args = ["{TRAINS}", "{self.picture}"]
            required = true
        """)

    def ask(self, text: str, *flags: str, resumes: bool = False) -> str:
        # Codex's own sandbox cannot start within the namespace that these tests run in.
        start = ["exec", "--dangerously-bypass-approvals-and-sandbox", *flags]
        return self.run(*start, *(["resume", "--last"] if resumes else []), text)


class Claude(Client):
    package, program = "claude-agent-sdk", "claude_agent_sdk/_bundled/claude"

    def __init__(self, folder: Path, url: str) -> None:
        super().__init__(folder, url)
        self.env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none"}
        trains = {"command": sys.executable, "args": [str(TRAINS), str(self.picture)]}
        self.servers = json.dumps({"mcpServers": {"trains": trains}})

    def ask(self, text: str, *flags: str, resumes: bool = False) -> str:
        allowed = "--allowedTools=Read,Edit,mcp__trains"
        start = [f"--mcp-config={self.servers}", allowed, *flags]
        return self.run(*start, *(["--continue"] if resumes else []), "-p", text)
