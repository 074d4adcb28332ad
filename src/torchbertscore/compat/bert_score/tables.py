"""bert-score's two tables, which users add to.

They are not in `utils`, because Python imports that module a second time when this package is
registered under the name `bert_score`, and both copies must hold the same tables.
"""

from collections import defaultdict
from functools import partial

from torchbertscore.catalog import models

model2layers = {entry.name: entry.layer for entry in models.entries()}

lang2model = defaultdict(
    partial(models.model_for, "*"),
    {lang: models.model_for(lang) for lang in ("en", "zh", "tr", "en-sci")},
)
