"""One self-contained HTML page: the ranking or curve, the warnings, and the examples."""

from torchbertscore.report.page import write_report

__all__ = ["write_report"]
