import copy
import inspect
import pickle
import sys
from collections import defaultdict
from importlib import import_module

import bert_score as original
import numpy as np
import pytest
import torch
from packaging.version import Version
from transformers import AutoModel, AutoTokenizer, PreTrainedModel

from tests.support import DISTILBERT, SMALL, assert_close, corpus, folder_of, sentences, stacked
from torchbertscore import BERTScoreWarning, Scorer, calibrate
from torchbertscore.compat import bert_score
from torchbertscore.compat.bert_score import BERTScorer, utils

PREDS, REFS = corpus(6)
BASELINE = "LAYER,P,R,F\n0,0,0,0\n1,0.5,0.5,0.5\n2,0,0,0\n"


def scores_of(drop_in, preds=PREDS, refs=REFS):
    return torch.stack(drop_in.score(preds, refs))


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]


def test_signatures_and_attributes_equal_the_originals():
    assert parameters(bert_score.plot_example) == parameters(original.plot_example)
    ours, theirs = parameters(bert_score.score), parameters(original.score)
    assert ours == [("cands", None), ("refs", None), *theirs[2:]]
    for name in ("__init__", "score", "compute_idf", "plot_example"):
        methods = (getattr(module.BERTScorer, name) for module in (bert_score, original))
        assert parameters(next(methods)) == parameters(next(methods))
    for name in set(utils.__all__) - {"lang2model", "model2layers"}:
        assert parameters(getattr(utils, name)) == parameters(getattr(original.utils, name))
    ours, theirs = bert_score.BERTScorer(SMALL), original.BERTScorer(str(folder_of(SMALL)), 1)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


def test_score_gives_three_tensors_and_the_hash_without_reloading(scorer, monkeypatch):
    bert_score.score(PREDS, REFS, SMALL, 2)
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", None)
    bert_score.score(PREDS, REFS, SMALL, 2)
    monkeypatch.undo()
    result, code = bert_score.score(
        candidates=PREDS, references=REFS, model_type=SMALL, idf=True, return_hash=True
    )
    assert_close(torch.stack(result), Scorer(SMALL, idf=True).score(PREDS, REFS))
    assert code.startswith(f"{SMALL}_L1_idf_version=torchbertscore-0.") and "(hug_trans=" in code
    assert bert_score.score("two words", "two words", SMALL)[2].tolist() == [pytest.approx(1)]


def test_all_layers_works_with_several_references_and_a_baseline():
    options = {"model_type": DISTILBERT, "lang": "en", "rescale_with_baseline": True}
    every = bert_score.BERTScorer(all_layers=True, **options)
    result = torch.stack(every.score(PREDS, REFS))
    assert result.shape == (3, 7, 6) and every.baseline_vals.shape == (7, 1, 3)
    assert_close(
        result[:, 2], torch.stack(bert_score.score(PREDS, REFS, num_layers=2, **options)), 1e-5
    )
    assert every.hash.endswith("-rescaled")
    assert_close(
        bert_score.BERTScorer(DISTILBERT, lang="en").baseline_vals, every.baseline_vals[5, 0]
    )


def test_idf_from_sentences_or_a_dict(scorer):
    refs = sentences(6, 3)
    weighted = bert_score.BERTScorer(SMALL, idf=True)
    with pytest.raises(ValueError, match="compute_idf"):
        weighted.score(PREDS, refs)
    weighted.compute_idf(PREDS)
    with pytest.warns(BERTScoreWarning, match="replaces"):
        weighted.compute_idf(refs)
    expected = stacked(Scorer(SMALL, idf=True).score(PREDS, refs))
    assert_close(torch.stack(weighted.score(PREDS[:2], refs[:2])), expected[:, :2])
    for table in (defaultdict(lambda: 1.0, {101: 0, 102: 0}), {101: 0, 102: 0, 5: 1}):
        result = bert_score.score(PREDS, refs, SMALL, idf=table)
        assert_close(torch.stack(result), scorer.score(PREDS, refs))


def test_the_originals_silent_faults_are_errors():
    with pytest.raises(ValueError, match="no baseline"):
        bert_score.score(PREDS, REFS, SMALL, lang="en", rescale_with_baseline=True)
    with pytest.raises(ValueError, match="preds has 6 examples and target has 5"):
        bert_score.BERTScorer(SMALL).score(PREDS, REFS[:5])


def test_plot_example_saves_a_figure(tmp_path):
    bert_score.plot_example("a river", "the bridge", SMALL, fname=str(tmp_path / "plot.png"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_idf_table_or_its_path_gives_the_native_result(tmp_path):
    table = calibrate.idf(SMALL, sentences(9, 3))
    table.save(path := tmp_path / "idf.json")
    expected = Scorer(SMALL, idf=table).score(PREDS, REFS)
    for idf in (table, path, str(path)):
        assert_close(torch.stack(bert_score.score(PREDS, REFS, SMALL, idf=idf)), expected)
        assert_close(scores_of(BERTScorer(SMALL, idf=idf)), expected)
    assert "_idf_" in BERTScorer(SMALL, idf=np.True_).hash


@pytest.mark.parametrize("idf", [PREDS, np.array(PREDS), 2, 0.5, {"cat": 1.0}])
def test_any_other_odd_idf_is_an_error(idf):
    with pytest.raises(TypeError, match="idf"):
        bert_score.score(PREDS, REFS, SMALL, idf=idf)


@pytest.mark.filterwarnings("ignore:texts in")
def test_the_tokenizers_limit_takes_effect_for_this_scorer_alone(scorer):
    drop_in, other = BERTScorer(SMALL), BERTScorer(SMALL)
    whole, cut = (
        scorer.score(PREDS, REFS),
        Scorer(SMALL, max_length=6, long_text="truncate").score(PREDS, REFS),
    )
    assert_close(scores_of(drop_in), whole)
    assert drop_in._tokenizer.model_max_length == 512
    drop_in._tokenizer.model_max_length = 6
    assert_close(scores_of(drop_in), cut)
    assert_close(scores_of(pickle.loads(pickle.dumps(drop_in))), cut)
    assert other._tokenizer.model_max_length == 512
    assert_close(scores_of(other), whole)
    other._tokenizer = AutoTokenizer.from_pretrained(folder_of(SMALL), model_max_length=6)
    assert_close(scores_of(other), cut)
    drop_in._tokenizer.model_max_length = 1024
    with pytest.warns(BERTScoreWarning, match="limit of 512"):
        assert_close(scores_of(drop_in), whole)


def test_changes_to_the_tokenizer_that_cannot_take_effect_are_errors():
    drop_in = BERTScorer(SMALL)
    with pytest.raises(ValueError, match="another vocabulary"):
        drop_in._tokenizer = AutoTokenizer.from_pretrained(folder_of("roberta-base"))
    drop_in._tokenizer.truncation_side = "left"
    with pytest.raises(ValueError, match="truncation_side"):
        scores_of(drop_in)
    drop_in._tokenizer.add_tokens(["kenobi"])
    with pytest.raises(ValueError, match="tokens added"):
        scores_of(drop_in)


def test_the_model_can_be_read_and_moved_but_not_harmed(scorer):
    drop_in, expected = BERTScorer(SMALL), scorer.score(PREDS, REFS)
    assert drop_in._model.config.max_position_embeddings == 512
    drop_in._model.config.hidden_size = 1
    assert BERTScorer(SMALL)._model.config.hidden_size == 128
    drop_in._model = drop_in._model.to("meta").eval()
    assert drop_in.device == "meta"
    assert_close(scorer.score(PREDS, REFS), expected)
    assert drop_in._model.cpu().device == torch.device("cpu")
    assert_close(scores_of(drop_in), expected)
    with pytest.raises(AttributeError, match="encoder_dtype"):
        drop_in._model.half()
    with pytest.raises(TypeError, match="encoder_dtype"):
        drop_in._model.to(torch.float16)
    with pytest.raises(AttributeError, match="model_type"):
        drop_in._model = torch.nn.Linear(1, 1)


def test_attributes_are_read_when_scoring(scorer, tmp_path, monkeypatch):
    (path := tmp_path / "b.csv").write_text(BASELINE)
    raw = stacked(scorer.score(PREDS, REFS))
    weighted = Scorer(SMALL, idf=True).score(PREDS, REFS)
    drop_in = BERTScorer(SMALL, lang="en", rescale_with_baseline=True)  # the catalog has none
    drop_in.baseline_path = path
    assert_close(scores_of(drop_in), 2 * raw - 1)
    assert drop_in.hash.endswith("-custom-rescaled")
    drop_in._baseline_vals = torch.full((3,), 0.75)
    assert_close(scores_of(drop_in), 4 * raw - 3)

    drop_in._rescale_with_baseline, drop_in._idf = False, True
    drop_in._idf_dict = utils.get_idf_dict([t for ts in REFS for t in ts], drop_in._tokenizer)
    assert_close(scores_of(drop_in), weighted)
    assert "_idf_" in drop_in.hash and "rescaled" not in drop_in.hash
    drop_in._idf_dict.update(dict.fromkeys(range(1000, 31_000), 1.0))
    assert_close(scores_of(drop_in), raw)

    drop_in._idf, drop_in._num_layers = False, 2
    assert_close(scores_of(drop_in), Scorer(SMALL, num_layers=2).score(PREDS, REFS))
    assert "_L2_no-idf" in drop_in.hash
    monkeypatch.setattr(
        PreTrainedModel, "from_pretrained", None
    )  # a change must not reload the weights
    drop_in._tokenizer.model_max_length = 100
    scores_of(drop_in)
    drop_in.device = "cuda:99"
    with pytest.raises(ValueError, match="cuda:99"):
        scores_of(drop_in)


def test_utils_give_the_originals_values():
    assert original.utils.model2layers.items() <= utils.model2layers.items()
    assert dict(original.utils.lang2model).items() <= utils.lang2model.items()
    assert utils.lang2model.default_factory() == original.utils.lang2model.default_factory()
    tokenizer = AutoTokenizer.from_pretrained(folder_of(SMALL), model_max_length=12)
    theirs = original.utils.get_idf_dict(PREDS, tokenizer, nthreads=0)
    ours = utils.get_idf_dict(PREDS, tokenizer)
    assert ours == pytest.approx(theirs) and ours[7] == theirs[7] > 0


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_the_steps_that_packages_import_give_a_scorers_values(layer):
    refs, tokenizer = sentences(6, 3), utils.get_tokenizer(SMALL)
    model, weights = utils.get_model(SMALL, layer).to("cpu"), utils.get_idf_dict(refs, tokenizer)
    expected = stacked(Scorer(SMALL, num_layers=layer, idf=True).score(PREDS, refs)).T
    assert_close(utils.bert_cos_score_idf(model, refs, PREDS, tokenizer, weights), expected)
    whole = utils.get_model(SMALL, layer, all_layers=True)
    every = utils.bert_cos_score_idf(whole, refs, PREDS, tokenizer, weights, all_layers=True)
    assert every.shape == (3, 6, 3)
    assert_close(every[layer], expected)


@pytest.mark.parametrize("all_layers", [False, True])
def test_those_steps_equal_the_originals_on_a_users_own_model(all_layers):
    model = AutoModel.from_pretrained(folder_of(SMALL))
    tokenizer = AutoTokenizer.from_pretrained(folder_of(SMALL), model_max_length=512)
    tokenizer.add_tokens(["unbelievably slowly"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    preds, refs = [*PREDS, "unbelievably slowly"], [*sentences(6, 3), "the river " * 300]
    weights = defaultdict(lambda: 1.0, {101: 0, 102: 0, 1996: 0.2})
    # In larger batches, the original's padding raises a negative best match to 0.
    options = {"device": "cpu", "all_layers": all_layers, "batch_size": 1}
    ours, theirs = (
        module.bert_cos_score_idf(model, refs, preds, tokenizer, weights, **options)
        for module in (utils, original.utils)
    )
    assert_close(ours, theirs, 1e-5)
    ours, theirs = (
        module.get_bert_embedding(preds, model, tokenizer, weights, **options)
        for module in (utils, original.utils)
    )
    for one, other in zip(ours, theirs, strict=True):
        assert one.dtype == other.dtype
        assert_close(one, other)


def test_names_and_mistakes_in_those_steps():
    assert utils.cache_scibert("scibert-scivocab-uncased") == utils.lang2model["en-sci"]
    assert utils.cache_scibert(SMALL) == SMALL
    with pytest.raises(AssertionError, match="has 2 layers"):
        utils.get_model(SMALL, 3)


def test_an_entry_added_to_the_tables_counts(monkeypatch):
    monkeypatch.setitem(utils.model2layers, SMALL, 2)
    monkeypatch.setitem(utils.lang2model, "eo", SMALL)
    assert_close(scores_of(BERTScorer(lang="EO")), Scorer(SMALL, num_layers=2).score(PREDS, REFS))


@pytest.fixture
def client(monkeypatch):
    """What `import bert_score` gives a package, once the name points at the drop-in."""
    monkeypatch.setitem(sys.modules, "bert_score", bert_score)
    for name in ("utils", "scorer"):
        monkeypatch.delitem(sys.modules, f"bert_score.{name}")
        monkeypatch.setattr(bert_score, name, getattr(bert_score, name))
    return import_module("bert_score")


def test_a_client_may_import_the_submodules_by_the_originals_name(client):
    assert import_module("bert_score.utils").model2layers is utils.model2layers
    assert import_module("bert_score.scorer").BERTScorer(SMALL).num_layers == 1


def test_unitxts_calls(client, scorer, capsys):
    drop_in = client.BERTScorer(model_type=SMALL, num_layers=None, batch_size=32, device="cpu")
    assert drop_in._tokenizer.model_max_length <= 1_000_000
    result = drop_in.score(cands=PREDS, refs=REFS, batch_size=32, verbose=True)
    assert_close(torch.stack(result), scorer.score(PREDS, REFS))
    out, err = capsys.readouterr()
    assert "sentences/sec" in out and "BERTScore" in err  # the progress bar
    drop_in.score(PREDS, REFS)
    assert capsys.readouterr() == ("", "")


def test_jurys_calls(client, scorer):
    assert Version(client.__version__) >= Version("0.3.10")
    assert client.utils.lang2model["en"] == "roberta-large"
    options = {
        "num_layers": client.utils.model2layers[SMALL],
        "idf": False,
        "rescale_with_baseline": False,
        "use_fast_tokenizer": False,
    }
    code = client.utils.get_hash(model=SMALL, use_custom_baseline=False, **options)
    drop_in = client.BERTScorer(model_type=SMALL, lang="en", baseline_path=None, **options)
    assert drop_in.hash == code  # or jury would make a new scorer for each call
    assert_close(scores_of(drop_in), scorer.score(PREDS, REFS))


@pytest.mark.parametrize(
    "call",
    [
        lambda: bert_score.score(PREDS, REFS),
        lambda: bert_score.score(PREDS, REFS[:5], SMALL),
        lambda: BERTScorer(SMALL, num_layers=3),
        lambda: BERTScorer(DISTILBERT, rescale_with_baseline=True),
        lambda: scores_of(BERTScorer(SMALL, idf=True)),
    ],
)
def test_where_the_original_asserts_either_handler_catches_the_error(call):
    with pytest.raises(AssertionError) as caught:
        call()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ValueError)


def test_a_missing_model_is_an_error_of_both_types(tmp_path):
    with pytest.raises(OSError, match="is not a folder") as caught:
        BERTScorer(tmp_path / "absent", 1)
    assert isinstance(caught.value, ValueError)


def test_the_advice_of_messages_can_be_followed(tmp_path):
    with pytest.warns(BERTScoreWarning, match="long_text='window'"):
        bert_score.score(PREDS, REFS, SMALL, max_length=8)
    options = {"max_length": 8, "long_text": "window"}
    result, code = bert_score.score(PREDS, REFS, SMALL, return_hash=True, **options)
    assert_close(torch.stack(result), Scorer(SMALL, **options).score(PREDS, REFS))
    assert code.endswith("_long_text=window_max_length=8")
    folder = folder_of(DISTILBERT)
    known = BERTScorer(folder, lang="en", rescale_with_baseline=True, known_as=DISTILBERT)
    assert_close(known.baseline_vals, BERTScorer(DISTILBERT, lang="en").baseline_vals)
    with pytest.raises(TypeError, match="'idff' is neither"):
        BERTScorer(SMALL, idff=True)


def test_empty_texts_give_one_warning_with_their_count():
    with pytest.warns(BERTScoreWarning) as caught:
        f1 = bert_score.score(["", "[CLS] [SEP]", "a", "a"], ["a", "a", " ", "a"], SMALL)[2]
    (warning,) = caught
    assert str(warning.message).startswith("3 of 4 examples have an empty")
    assert warning.filename == __file__
    assert_close(f1, [0, 0, 0, 1])


def test_a_pickle_holds_the_idf_weights_and_the_baseline_but_no_token(tmp_path):
    (path := tmp_path / "b.csv").write_text(BASELINE)
    options = {"rescale_with_baseline": True, "baseline_path": path}
    drop_in = BERTScorer(SMALL, idf=True, idf_sents=sentences(2, 3), **options)
    expected = scores_of(drop_in)
    path.unlink()
    for twin in (pickle.loads(pickle.dumps(drop_in)), copy.deepcopy(drop_in)):
        assert_close(scores_of(twin), expected)
    given = BERTScorer(SMALL, idf=defaultdict(lambda: 2.0, {1996: 9.0}))
    assert_close(scores_of(pickle.loads(pickle.dumps(given))), scores_of(given))
    private = BERTScorer(SMALL, token="hf_secret", local_files_only=True)
    assert b"hf_secret" not in pickle.dumps(private) and "hf_secret" not in private.hash


def test_scoring_inside_a_compiled_function(scorer):
    drop_in = BERTScorer(SMALL)
    doubled = torch.compile(lambda x: x * drop_in.score(PREDS, REFS)[2], backend="eager")
    assert_close(doubled(torch.tensor(2.0)), 2 * scorer.score(PREDS, REFS).f1)


@pytest.mark.filterwarnings("ignore:texts in")
def test_a_long_text_is_cut_as_in_the_original():
    start = "the river " * 300
    assert_close(bert_score.score(start + "bridge", start + "apples", SMALL)[2], [1])
    for tokenizer in (utils.get_tokenizer(SMALL), AutoTokenizer.from_pretrained(folder_of(SMALL))):
        tokenizer.model_max_length = 512
        assert len(utils.sent_encode(tokenizer, start)) == 512


def test_every_language_keeps_the_originals_encoder_and_none_is_refused(monkeypatch):
    for lang in ("en", "zh", "tr", "en-sci", "km", "am", "th", "de"):
        assert utils.lang2model.copy()[lang] == original.utils.lang2model.copy()[lang]
    monkeypatch.setitem(utils.lang2model, "en", SMALL)
    russian = ["Городской совет закрыл старый мост в понедельник из-за наводнения."] * 20
    assert_close(bert_score.score(russian, russian, lang="en")[2], [1] * 20)


def test_a_missing_tokenizer_raises_the_originals_type_of_error(tmp_path):
    with pytest.raises(OSError, match=r"config\.json"):
        utils.get_tokenizer(str(tmp_path))
