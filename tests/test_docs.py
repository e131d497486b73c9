"""The docs' links lead somewhere, their commands compose, and the tutorial's quick ones run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import grid
from parallelx.config.compose import compose
from tests.helpers import ROOT, finish, start

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / page).read_text().replace("\\\n", ""), re.DOTALL)
    return re.findall(r"^parallelx .*", "".join(blocks), re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    dead = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {link}")
    assert dead == []


def test_the_readmes_and_the_tutorials_jobs_compose(monkeypatch):
    monkeypatch.chdir(ROOT)
    jobs = [shlex.split(line, comments=True)[1:] for line in commands("README.md") + commands("docs/tutorial.md")]
    configs = [
        compose([word for word in job if "=" in word], sweep="-m" in job)[0]
        for job in jobs
        if job[0] not in ("check", "diff")
    ]
    assert {config.task.name for config in configs} >= {"auto", "train", "finetune"}


TUTORIAL = [line for line in commands("docs/tutorial.md") if "HuggingFaceTB" not in line]


@pytest.fixture
def offline_with_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.slow
@pytest.mark.sample("*parallel=tp2 task=train")
@pytest.mark.usefixtures("offline_with_examples")
@pytest.mark.parametrize("line", TUTORIAL)
def test_the_tutorial_runs(tmp_path, line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    fails = line.endswith("# fails")
    assert (done.returncode, done.stdout.startswith("FAIL")) == (int(fails), fails), done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("offline_with_examples")
@pytest.mark.parametrize("line", TUTORIAL[1:])
def test_the_rest_of_the_tutorial_runs_warm(tmp_path, line):
    words = shlex.split(
        line.replace("torchrun", shlex.join([sys.executable, "-m", "torch.distributed.run"])), comments=True
    )
    status, screen = finish(start(["-m", *words], tmp_path))
    fails = line.endswith("# fails")
    assert (status, bool(re.search("^FAIL", screen, re.MULTILINE))) == (int(fails), fails), screen


def test_every_generated_section_names_its_commit():
    sections = {
        f"{page.name}: {name}": text
        for page in PAGES
        for name, text in re.findall(r"<!-- ([\w -]+) -->\n((?:(?!<!--).)*)<!-- end -->", page.read_text(), re.DOTALL)
    }
    assert "performance.md: speed" in sections
    assert [name for name, text in sections.items() if not re.search(r"\*From commit [0-9a-f]{7}", text)] == []


def test_a_benchmark_writes_its_section_with_the_commits_of_its_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "DOCS", tmp_path)
    (page := tmp_path / "page.md").write_text("Before\n<!-- a -->\nold\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n")
    grid.fill("page.md", "a", r"new \1", [{"commit": "b" * 40}, {}, {"commit": "a" * 40}])
    new = "new \\1\n\n*From commit aaaaaaa and bbbbbbb.*"
    assert page.read_text() == f"Before\n<!-- a -->\n{new}\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n"
