"""`torchbertscore check`: prove the set-up on this machine."""

from torchbertscore.cli.check.report import run as run
