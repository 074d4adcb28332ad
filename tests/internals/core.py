"""What the tests need of the scorer's insides."""

# ruff: noqa: F401 (tests import these names from here)

from torchbertscore.catalog import models
from torchbertscore.cli.main import main
from torchbertscore.distributed import Ranks
from torchbertscore.encoder import Encoder, Span
from torchbertscore.inputs import check_examples
from torchbertscore.measures import EXTRA_MEASURES, ExtraMeasure
from torchbertscore.results.signs import is_copy, is_off_target, is_repeating
from torchbertscore.results.statistics import holm, mean_interval
from torchbertscore.scoring import pairs
from torchbertscore.scoring.cache import ReferenceCache
from torchbertscore.scoring.embedder import Embedder
from torchbertscore.scoring.matching import lookup
from torchbertscore.settings import default_model
from torchbertscore.text.tokenizer import Tokenizer


def engine_of(owner):
    """Of a `Scorer`, a reward or a metric."""
    return getattr(owner, "scorer", owner)._engine


def cache_of(owner):
    return engine_of(owner).embedder.cache


def waiting_calls(reward):
    return len(reward._waiting)


def is_scoring(reward):
    return reward._lock.locked() and not reward._waiting


def score_with_weights(scorer, preds, refs, weights):
    """As the bert-score drop-in does with an idf dict."""
    examples = check_examples(preds, refs)
    return engine_of(scorer).score_layers(examples, Ranks(), lookup(weights, 1.0)).values


def before_embedding(monkeypatch, hook):
    """Call `hook(ids, batch_tokens)` before scoring gives an encoder the ids of some texts."""
    network_of = Encoder.network.fget

    class Watched:
        def __init__(self, encoder):
            self.network = network_of(encoder)

        def __getattr__(self, name):
            return getattr(self.network, name)

        def embed(self, *given):
            hook(*given)
            return self.network.embed(*given)

    monkeypatch.setattr(Encoder, "network", property(Watched))


def before_matching(monkeypatch, hook):
    """Call `hook(bank, preds, refs, batch_tokens)` before each step's pairs are matched."""
    match = pairs.match_pairs
    monkeypatch.setattr(pairs, "match_pairs", lambda *given: (hook(*given), match(*given))[1])


def after_matching(monkeypatch, change):
    """Pass each step's `[pairs, layers, 2]` of precision and recall through `change`."""
    match = pairs.match_pairs
    monkeypatch.setattr(pairs, "match_pairs", lambda *given: change(match(*given)))


def around_steps(monkeypatch, context):
    """Run the loop over a call's steps, and nothing else, within `context()`."""
    run = Embedder.run

    def wrapped(self, job, *rest):
        def steps(*given):
            with context():
                yield from job(*given)

        return run(self, steps, *rest)

    monkeypatch.setattr(Embedder, "run", wrapped)


def record_embedded(monkeypatch):
    """The ids of every text that reaches an encoder from now on."""
    seen = []
    before_embedding(monkeypatch, lambda texts, _: seen.extend(map(tuple, texts)))
    return seen


def record_tokenized(monkeypatch):
    seen, tokenize = [], Tokenizer.__call__
    monkeypatch.setattr(
        Tokenizer, "__call__", lambda s, texts: seen.extend(texts) or tokenize(s, texts)
    )
    return seen
