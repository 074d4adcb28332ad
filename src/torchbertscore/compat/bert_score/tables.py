"""bert-score's two tables, which users add to.

They are not in `utils`, because Python imports that module a second time when this package is
registered under the name `bert_score`, and both copies must hold the same tables.
"""

from collections import defaultdict
from functools import partial

from torchbertscore.catalog import models

model2layers = {entry.name: entry.layer for entry in models.entries()}

# These are bert-score's choices. Our own defaults differ for some languages.
lang2model = defaultdict(
    partial(str, "bert-base-multilingual-cased"),
    {
        "en": "roberta-large",
        "zh": "bert-base-chinese",
        "tr": "dbmdz/bert-base-turkish-cased",
        "en-sci": "allenai/scibert_scivocab_uncased",
    },
)
