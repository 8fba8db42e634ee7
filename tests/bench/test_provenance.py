"""The commit that is stamped on a measurement."""

import shutil
import subprocess

import pytest

from vggkernels import cli
from vggkernels.bench.measuring import hardware
from vggkernels.bench.records import read_report
from vggkernels.study.comparison import markdown_tables


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Commits a project with the package at a place inside it, and returns the commit."""

    def git(*arguments):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=tmp_path, text=True).strip()

    def make(project, place):
        (tmp_path / place / "vggkernels").mkdir(parents=True)
        (tmp_path / place / "vggkernels" / "__init__.py").touch()
        (tmp_path / "pyproject.toml").write_text(f'[project]\nname = "{project}"\n')
        for step in ("init -q", "add .", "commit -qm start"):
            git(*step.split())
        monkeypatch.setattr(hardware, "CHECKOUT", tmp_path / place)
        return git("rev-parse", "--short", "HEAD")

    if not shutil.which("git"):
        pytest.skip("needs git")
    monkeypatch.delenv("VGGKERNELS_COMMIT", raising=False)
    return make


def test_a_checkout_gives_its_commit_and_says_when_its_sources_are_edited(repository, tmp_path):
    head = repository("vggkernels", ".")
    (tmp_path / "h100.json").touch()
    assert hardware.commit() == head
    (tmp_path / "vggkernels" / "__init__.py").write_text("# edited")
    assert hardware.commit() == f"{head}-dirty"


@pytest.mark.parametrize(("project", "place"), [("other", "."), ("other", "venv/lib"), ("vggkernels", "venv/lib")])
def test_a_repository_around_an_installed_package_gives_none(repository, project, place):
    repository(project, place)
    assert hardware.commit() is None


def test_the_variable_reaches_the_files_and_the_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "why_no_gpu", lambda: "it is hidden")
    monkeypatch.setenv("VGGKERNELS_COMMIT", "abc1234")
    outputs = ["--json", str(tmp_path / "run.json"), "--csv", str(tmp_path / "run.csv")]
    assert cli.main(["run", "--inputs", "8", "--outputs", "4", *outputs]) == 0
    assert "commit abc1234" in capsys.readouterr().out
    assert "commit abc1234" in markdown_tables(read_report(tmp_path / "run.json"))
    assert (tmp_path / "run.csv").read_bytes().endswith(b",abc1234\r\n")
