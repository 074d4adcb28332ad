import pytest
import torch

from tests.internals.encoder import KNOWN_ANSWERS, run_command, token_ids
from tests.support import SHARED, SMALL, assert_close, folder_of, run, sentences
from tests.tiny import MODELS, save_tiny
from torchbertscore import Scorer, calibrate
from torchbertscore.compat import bert_score as drop_in

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore")]

# bert-score cannot find the layers of these, or transformers 4.46.3 lacks them.
UNSUPPORTED = {"gpt2", "modernbert", "squeezebert"}


@pytest.mark.parametrize("name", sorted(set(MODELS) - UNSUPPORTED))
def test_each_family(original, name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"{name}-")  # bert-score tells T5 by the path
    save_tiny(name, folder)
    preds, refs = sentences(6, 0, longest=40), sentences(6, 1, longest=40)
    expected = original.score(preds, refs, str(folder), 2, batch_size=1, use_fast_tokenizer=True)
    assert_close(Scorer(folder, num_layers=2).score(preds, refs), torch.stack(expected), 1e-5)


def test_bert_score_reads_our_baseline(original, tmp_path):
    path, preds, refs = str(tmp_path / "b.csv"), sentences(4, 0), sentences(4, 1)
    calibrate.baseline(SMALL, sentences(200, 2)).save(path)
    options = {"lang": "en", "rescale_with_baseline": True, "baseline_path": path}
    theirs = original.BERTScorer(SMALL, **options)
    theirs._tokenizer.model_max_length = 512
    assert_close(
        Scorer(SMALL, **options).score(preds, refs), torch.stack(theirs.score(preds, refs)), 1e-5
    )


@pytest.mark.parametrize("key", [key for key in KNOWN_ANSWERS["scores"] if "roberta" not in key])
def test_the_answers_that_check_stores_are_bert_scores(original, key):
    """roberta-large's are left out for their time. The command itself compares them with ours."""
    model = key.partition(",")[0]
    preds, refs = map(list, zip(*KNOWN_ANSWERS["pairs"], strict=True))
    found = original.score(preds, refs, model, batch_size=1, nthreads=0)
    assert_close(torch.stack(found), KNOWN_ANSWERS["scores"][key])


ODD = [
    "The cafe\u0301 in Ha\u0300 No\u0323\u0302i, \u1112\u1161\u11ab \uff76\uff80\uff76\uff85",
    "a\x85b ------- c\u200b\ufffd\x00d \u0928\u092e\u0938\u094d\u0924\u0947 \u095b",
    "x <unk> y<unk>z [UNK] <mask> <pad> w </s>",
    "It cost 1,000,000 or 12, ``they'' said. \u039f\u0394\u039f\u03a3  <extra_id_0>!",
]


@pytest.mark.parametrize(
    "model",
    [
        "distilbert-base-uncased",
        "bert-base-multilingual-cased",
        "roberta-base",
        "xlm-roberta-base",
        "t5-small",
        "albert-base-v2",
        "facebook/bart-large-mnli",
        "distilbert/distilgpt2",
    ],
)
def test_token_ids_equal_the_slow_tokenizers(original, model):
    slow = original.utils.get_tokenizer(model)
    ours = token_ids(Scorer(model, num_layers=1), ODD)
    assert ours == [original.utils.sent_encode(slow, text) for text in ODD]


@pytest.mark.shared
@pytest.mark.parametrize(
    "names",
    [
        ["newstest2017.online-A.0.ru-en", "newstest2017-ruen-ref.en"],
        ["newstest2017.apertium-unconstrained.4769.en-fi", "newstest2017-enfi-ref.fi"],
        [f"generaltest2022.zh-en.{part}.en" for part in ("hyp.Online-W", "ref.A", "ref.B")],
        ["generaltest2022.en-de.hyp.Lan-Bridge.de", "generaltest2022.en-de.ref.A.de"],
        ["realsumm.presumm.out_abs.txt", "realsumm.presumm.ref.txt"],
    ],
    ids=lambda names: names[0],
)
def test_the_command_agrees_on_real_files(names, tmp_path_factory, capsys):
    from transformers import AutoModel, AutoTokenizer

    folder = tmp_path_factory.mktemp("small")  # bert-score needs the length limit spelled out
    AutoModel.from_pretrained(folder_of(SMALL)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder_of(SMALL), model_max_length=512).save_pretrained(folder)
    cand, *refs = (str(SHARED / "data" / "text" / name) for name in names)
    flags = ["-c", cand, "-r", *refs, "-m", str(folder), "-l", "1", "-s"]
    # Its flag is inverted: this one switches the fast tokenizer off.
    theirs = run(
        "-m", "bert_score_cli.score", *flags, "--use_fast_tokenizer", env={"PYTHONUTF8": "1"}
    )
    assert run_command(["score", *flags]) == 0

    def numbers(out):
        summary, *lines = out.splitlines()
        return [[float(x) for x in row] for row in [summary.split()[2::2], *map(str.split, lines)]]

    assert_close(numbers(capsys.readouterr().out), numbers(theirs), 1e-5)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("spaced_by_its_files", [False, True])
def test_use_fast_tokenizer(original, fast, spaced_by_its_files, tmp_path_factory):
    from transformers import AutoModel, AutoTokenizer

    model = "roberta-base"
    if spaced_by_its_files:
        source, folder = folder_of(model), tmp_path_factory.mktemp("spaced-")
        AutoModel.from_pretrained(source, num_hidden_layers=2).save_pretrained(folder)
        AutoTokenizer.from_pretrained(source, add_prefix_space=True).save_pretrained(folder)
        model = str(folder)
    preds, refs = sentences(4, 0), sentences(4, 1)
    options = {"idf": True, "idf_sents": refs, "nthreads": 0, "use_fast_tokenizer": fast}
    ours, theirs = (module.BERTScorer(model, 2, **options) for module in (drop_in, original))
    assert ours._idf_dict == pytest.approx(theirs._idf_dict)
    for tokenizer in (theirs._tokenizer, drop_in.utils.get_tokenizer(model, fast)):
        assert drop_in.utils.get_idf_dict(refs, tokenizer) == pytest.approx(theirs._idf_dict)
    assert_close(*(torch.stack(s.score(preds, refs, batch_size=1)) for s in (ours, theirs)), 1e-5)
