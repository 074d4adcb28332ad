"""TEMPORARY: old names."""

from torchbertscore.scoring.keywords import *  # noqa: F403
from torchbertscore.scoring.keywords import settings_among as settings_from  # noqa: F401
