"""Runs the examples in the docs as a newcomer would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import rows, write, write_jsonl
from tests.support.processes import BIN, clean_environment

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store_url():
    return None


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def run(server, data):
    write_jsonl(data / "web/0.jsonl", rows("web", 50))
    write_jsonl(data / "code/0.jsonl", rows("code", 50))
    environment = clean_environment(MIXFEED_SERVER=server.address, PATH=f"{BIN}:/usr/bin:/bin")

    def run(program, text):
        command = [*program, "-c", text.replace("127.0.0.1:7447", server.address)]
        options = {"cwd": data.parent, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(command, timeout=120, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_the_readme_and_the_batcher_page(run):
    trainer, in_process = blocks("README.md", "python")
    assert len(run([sys.executable], trainer).splitlines()) == 10
    assert '"from": "web"' in run(["sh", "-e"], blocks("README.md", "sh")[-1])
    for example in (in_process, *blocks("docs/batcher.md", "python")):
        run([sys.executable], example)


def test_the_jobs_page(run, data):
    write(data.parent / "job.toml", blocks("docs/jobs.md", "toml")[0].encode())
    output = run(["sh", "-e"], blocks("docs/jobs.md", "sh")[0])
    assert "code=3 web=7" in output
    assert output.endswith("Deleted job 'run1'.\n")


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path if path else page).read_text()
            titles = re.findall(r"^#+ (.*)", target, re.MULTILINE)
            assert not anchor or anchor in [title.lower().replace(" ", "-") for title in titles]
