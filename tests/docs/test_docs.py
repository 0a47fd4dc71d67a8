"""The manual's examples run: `python` blocks in one namespace a page, and `console` blocks."""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from click.testing import CliRunner

from ckptstore.cli import main
from tests.docs import reference

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
BLOCK = re.compile(r'^```(python|console)(?: title="(.*?)")?\n(.*?)^```', re.S | re.M)


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CKPT_STORE", raising=False)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            exec(compile(text, name(page), "exec"), vars(module))
        else:
            for line in re.findall(r"^\$ ckpt (.*)", text, re.M):
                words = [sys.executable if word == "python" else word for word in shlex.split(line)]
                result = CliRunner().invoke(main, words, catch_exceptions=False)
                assert result.exit_code == 0, f"ckpt {line}\n{result.output}"


def test_the_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
