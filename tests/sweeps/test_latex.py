"""The LaTeX tables compile."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import DISTILBERT

pytestmark = pytest.mark.browser


def compiled(table, packages):
    """pdflatex's log."""
    assert shutil.which("pdflatex"), "this test needs pdflatex on the PATH"
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    Path("paper.tex").write_text(f"{preamble}\n{table}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and Path("paper.pdf").exists(), result.stdout
    return result.stdout


def test_a_sweeps_table_and_plot_go_into_a_paper_and_fit_its_width(cli, sweep):
    flags = "--rescale_with_baseline --against model.lr=0.1 --format latex --plot curves.pdf"
    table = cli(f"{sweep} -m {DISTILBERT} {flags}")
    figure = "\\noindent\\includegraphics[width=\\linewidth]{curves.pdf}\n"
    assert r"Overfull \hbox" not in compiled(table + figure, "booktabs,graphicx")


def test_awkward_names_compile_with_booktabs_alone(cli, three):
    shutil.copy("b", "d")
    names = ["a_b & 50%", "=1|*x* <b>\n[c]", r"[#$\{~^}--é]", "=1|*x* <b>\n[c]"]
    table = cli("a b c d --format latex --names", *names)
    assert r"a\_b \& 50\% & 1 &" in table and r"$-$0.1000\rlap{$^*$}" in table
    compiled(table, "booktabs")
