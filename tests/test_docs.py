"""The docs' links lead somewhere, their jobs compose, and the quick commands of the README and the guides run."""

import re
import shlex
import shutil
import socket
import sys

import pytest

from benchmarks import grid
from parallelx.config.compose import compose
from tests.helpers import ROOT, finish, start

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "benchmarks").rglob("*.md"))]


def commands(page):
    """Each command's words, and the comment that says what to expect of it."""
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text().replace("\\\n", ""), re.DOTALL)
    return [(shlex.split(line, comments=True), line.partition("  # ")[2]) for line in "".join(blocks).splitlines()]


def quick_commands(page):
    return [(words, comment) for words, comment in commands(page) if not re.search("downloads|takes|needs", comment)]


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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_page_that_the_code_names_exists():
    sources = [path for folder in ("parallelx", "conf", "launch", "examples") for path in (ROOT / folder).rglob("*")]
    texts = [path.read_text() for path in sources if path.suffix in (".py", ".yaml", ".sh", ".sbatch")]
    named = set(re.findall(r"docs/[\w-]+\.md", "".join(texts)))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_manuals_jobs_compose(monkeypatch):
    monkeypatch.chdir(ROOT)
    jobs = [words[1:] for page in MANUAL for words, _ in commands(page) if words[0] in ("parallelx", "launch/run.sh")]
    configs = [
        compose([word for word in job if "=" in word])[0]
        for job in jobs
        if job[0] not in ("check", "diff", "report", "preview", "-m")
    ]
    assert {config.task.name for config in configs} >= {"auto", "train", "finetune"}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in MANUAL if quick_commands(page)], ids=lambda page: page.stem)
def test_a_pages_quick_commands_run_in_order(tmp_path, monkeypatch, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "outputs").mkdir()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Another test's torchrun may have the default port.
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))
    programs = {"torchrun": [sys.executable, "-m", "torch.distributed.run"], "python": [sys.executable]}
    for words, comment in quick_commands(page):
        arguments = [part for word in words[1:] for part in programs.get(word, [word])]
        module = {"parallelx": ["-m", "parallelx"], "python": []}[words[0]]
        status, screen = finish(start([*module, *arguments], tmp_path, cold=False))
        fails = "fails" in comment
        assert (status, bool(re.search("^FAIL", screen, re.MULTILINE))) == (int(fails), fails), f"{words}\n{screen}"


def test_every_generated_section_names_its_commit():
    sections = {
        f"{page.name}: {name}": text
        for page in PAGES
        for name, text in re.findall(r"<!-- ([\w -]+) -->\n((?:(?!<!--).)*)<!-- end -->", page.read_text(), re.DOTALL)
    }
    assert "speed.md: speed" in sections
    assert [name for name, text in sections.items() if not re.search(r"\*From commit [0-9a-f]{7}", text)] == []


def test_a_benchmark_writes_its_section_with_the_commits_of_its_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "RESULTS", tmp_path)
    (page := tmp_path / "page.md").write_text("Before\n<!-- a -->\nold\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n")
    grid.fill("page.md", "a", r"new \1", [{"commit": "b" * 40}, {}, {"commit": "a" * 40}])
    new = "new \\1\n\n*From commit aaaaaaa and bbbbbbb.*"
    assert page.read_text() == f"Before\n<!-- a -->\n{new}\n<!-- end -->\n<!-- b -->\nkept\n<!-- end -->\n"
