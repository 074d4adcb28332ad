"""Makes a release's samples: python -m tests.released.freeze FOLDER, with that release installed.

Samples are made once and never changed. `test_released.py` loads every folder of them.
"""

import json
import pickle
import sys
from pathlib import Path

import lightning as L
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MetricCollection

import torchbertscore as t
from tests.released.module import LOADER, PREDS, REFS, Saved
from tests.support import DISTILBERT, SMALL, SMALL_NLI, sentences, stacked
from torchbertscore import calibrate
from torchbertscore.compat import bert_score, evaluate, torchmetrics
from torchbertscore.lightning import BERTScoreCallback


def filled(metric, **labels):
    metric.update(PREDS, REFS, **labels)
    return metric


class Copier(L.Callback):
    def on_validation_epoch_end(self, trainer, module):
        self.copy = pickle.loads(pickle.dumps(module.bertscore))


def reward():
    return t.BERTScoreReward(SMALL, column="answer", measure="recall", score_reasoning=True)


def collected():
    """A module that logs a collection."""
    return Saved(MetricCollection({"f1": t.BERTScore(SMALL, measure="f1")}, prefix="val/"))


def save_run(folder):
    """A run's folder, with the checkpoint that it ended on, and scores with the NLI columns."""
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    callback = BERTScoreCallback(save_dir=folder / "runs")
    trainer = L.Trainer(max_epochs=2, callbacks=[callback], **options)
    trainer.fit(module := collected(), LOADER, LOADER)
    trainer.save_checkpoint(folder / "run.ckpt")
    trainer.test(module, LOADER)
    t.Scorer(DISTILBERT, entailment=True).score(PREDS, REFS).save(folder / "checked.jsonl")


def objects(folder):
    table, weighted = calibrate.idf(SMALL, sentences(9, 3)), t.Scorer(SMALL, idf=True)
    scores = weighted.score(PREDS, REFS, ids=[4, 3, 2, 1, 0], groups=list("aabba"))
    rescaled = {"lang": "en", "rescale_with_baseline": True, "num_layers": 1}
    callback, module = BERTScoreCallback(worst=2, confidence=0.9), Saved(t.BERTScore(SMALL))
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = L.Trainer(max_epochs=1, callbacks=[callback], **options)
    trainer.fit(module, LOADER, LOADER)
    trainer.save_checkpoint(folder / "module.ckpt")
    sharded = t.BERTScore(SMALL)
    sharded.persistent(True)
    sampler = DistributedSampler(LOADER.dataset, num_replicas=2, rank=1, shuffle=False)
    loader = DataLoader(LOADER.dataset, 2, sampler=sampler, collate_fn=t.collate)
    trainer = L.Trainer(callbacks=[BERTScoreCallback(), copier := Copier()], **options)
    trainer.validate(Saved(sharded), loader)
    scores.save(folder / "scores.jsonl")
    return {
        "Alignment": weighted.align(PREDS[0], REFS[0][0]),
        "BERTScore": filled(t.BERTScore(SMALL, idf=table, prefix="v/"), ids=range(5), groups="g"),
        "BERTScore-measure": filled(t.BERTScore(DISTILBERT, measure="recall", **rescaled)),
        "BERTScore-sharded": copier.copy,
        "BERTScore-view": filled(t.BERTScore(SMALL)).f1,
        "BERTScoreCallback": callback,
        "BERTScoreReward": reward(),
        "BERTScoreWarning": t.BERTScoreWarning("a warning"),
        "Baseline": calibrate.baseline(SMALL, sentences(200, 1)),
        "CheckedScores": t.Scorer(DISTILBERT, entailment=SMALL_NLI, support=SMALL_NLI).score(
            PREDS, REFS, sources=PREDS[::-1]
        ),
        "Comparison": t.compare(scores, weighted.score(PREDS[::-1], REFS, ids=[4, 3, 2, 1, 0])),
        "IdfTable": table,
        "LayerCorrelations": calibrate.layer(SMALL, PREDS, REFS, range(5)),
        "PairwiseScores": weighted.pairwise(PREDS, PREDS),
        "Scorer": t.Scorer(DISTILBERT, idf=table, **rescaled),
        "Scores": scores,
        "Settings": t.Scorer(SMALL, idf=table, long_text="window").settings,
        "TokenMatch": weighted.align("a", "b").prediction[1],
        "compat.BERTScorer": bert_score.BERTScorer(SMALL),
        "compat.BERTScorer-layers": bert_score.BERTScorer(DISTILBERT, all_layers=True, **rescaled),
        "compat.BERTScore": filled(torchmetrics.BERTScore(SMALL, idf=True)),
        "compat.BERTScore-layers": filled(torchmetrics.BERTScore(SMALL, all_layers=True)),
        "compat.evaluate": evaluate.load("bertscore", cache_dir="outputs", keep_in_memory=True),
    }


def values(name, thing):
    """Numbers that can only come from an object that is whole."""
    match name.partition("-")[0]:
        case "Alignment":
            return [thing.f1, *thing.similarities[1], *(m.weight for m in thing.reference)]
        case "BERTScore":
            means = thing.compute()
            return list(means.values()) if isinstance(means, dict) else [means]
        case "BERTScoreCallback":
            return thing.state_dict()["best"]["bertscore_f1"]["f1"]
        case "BERTScoreReward":
            return [*thing(PREDS, answer=REFS), len(thing.__name__)]
        case "BERTScoreWarning":
            return [len(str(thing))]
        case "Baseline":
            return [*thing.values.flatten(), thing.pairs]
        case "CheckedScores":
            claims = [claim["support"] for own in thing.claims for claim in own]
            return [*thing.checked_f1, *thing.contradiction, *thing.support, *claims]
        case "Comparison":
            return [thing.difference, *thing.interval, thing.p_value]
        case "IdfTable":
            return t.Scorer(SMALL, idf=thing).score(PREDS, REFS).f1
        case "LayerCorrelations":
            return thing.correlations
        case "PairwiseScores":
            return stacked(thing).flatten()
        case "Scorer":
            return thing.score(PREDS, REFS).f1
        case "Scores":
            explained = t.Scorer(SMALL, idf=True).explain(thing.worst(1))[0].f1
            return [*stacked(thing).flatten(), *thing.ids, thing.by_group()["b"].mean(), explained]
        case "Settings":
            return t.Scorer(**vars(thing)).score(PREDS, REFS).f1
        case "TokenMatch":
            return thing[1:]
        case "compat.BERTScorer":
            return thing.score(PREDS, REFS)[2].flatten()
        case "compat.BERTScore":
            return thing.compute()["f1"].flatten()
        case "compat.evaluate":
            return thing.compute(predictions=PREDS, references=REFS, model_type=SMALL)["f1"]


def main(folder):
    folder.mkdir()
    save_run(folder)
    expected = {}
    for name, thing in objects(folder).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
        expected[name] = [float(value) for value in values(name, thing)]
    (folder / "values.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in expected.items())
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
