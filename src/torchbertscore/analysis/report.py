"""Moved to `torchbertscore.report`."""

from torchbertscore.report import write_report as write_report
