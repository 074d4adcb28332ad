import pickle
import warnings

import pytest
from torch.utils.data import DataLoader

from benchmarks.data import DEFAULT_FOLDER as DATA
from benchmarks.data import read_rows
from tests.internals.text import reload_languages_at_each_use, use_as_default, would_refuse
from tests.loops import Module, fit
from tests.support import SMALL, sentences
from tests.text.english import ENGLISH
from tests.tiny import save_tiny
from torchbertscore import BERTScore, BERTScoreReward, BERTScoreWarning, Scorer, bert_score, collate
from torchbertscore.compat.bert_score import BERTScorer
from torchbertscore.compat.bert_score.utils import lang2model

MULTILINGUAL_BERT = "bert-base-multilingual-cased"
MULTILINGUAL_NLI = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
GERMAN = "Die Brücke bleibt bis Montag geschlossen, weil das Wasser zu hoch steht."
# A sentence about the rain, another about the rain, and one about a book. A model wrote them.
SENTENCES = {
    "km": ("ថ្ងៃនេះមានភ្លៀងធ្លាក់ខ្លាំង", "ភ្លៀងធ្លាក់ខ្លាំងណាស់នៅថ្ងៃនេះ", "បងប្រុសខ្ញុំចូលចិត្តអានសៀវភៅ"),
    "am": ("ዛሬ ከባድ ዝናብ ዘነበ", "ዛሬ ዝናቡ ከባድ ነበር", "ወንድሜ መጽሐፍ ማንበብ ይወዳል"),
    "lo": ("ມື້ນີ້ຝົນຕົກໜັກ", "ຝົນຕົກໜັກຫຼາຍໃນມື້ນີ້", "ອ້າຍຂອງຂ້ອຍມັກອ່ານປຶ້ມ"),
    "si": ("අද තද වැස්සක් වැටුණා", "අද වැස්ස හරිම තදයි", "අයියා පොත් කියවීමට කැමතියි"),
    "or": ("ଆଜି ପ୍ରବଳ ବର୍ଷା ହେଲା", "ଆଜି ବହୁତ ବର୍ଷା ହେଉଛି", "ମୋ ଭାଇ ବହି ପଢ଼େ"),
    "th": (
        "วันนี้ฝนตกหนักมากตั้งแต่เช้าจนถึงเย็นทำให้ถนนหลายสายในกรุงเทพมหานครมีน้ำท่วมขังและการจราจรติดขัดเป็นเวลานานหลายชั่วโมง",
        "ฝนที่ตกหนักตลอดทั้งวันนี้ทำให้เกิดน้ำท่วมบนถนนหลายสายของกรุงเทพมหานครและรถติดอย่างหนักต่อเนื่องกันนานหลายชั่วโมง",
        "พี่ชายของฉันชอบอ่านหนังสือเกี่ยวกับประวัติศาสตร์และมักจะไปห้องสมุดของมหาวิทยาลัยทุกวันเสาร์เพื่อยืมหนังสือเล่มใหม่กลับบ้าน",
    ),
    "dv": ("މިއަދު ވާރޭ ވެހެނީ", "މިއަދު ބޮޑަށް ވާރޭ ވެހުނު", "ބޭބެ ފޮތް ކިޔަނީ"),
    "bo": ("དེ་རིང་ཆར་པ་ཆེན་པོ་བབས", "དེ་རིང་ཆར་པ་འབབ་ཀྱི་འདུག", "ངའི་ཇོ་ལགས་དེབ་ཀློག་པར་དགའ"),
}


@pytest.fixture
def small_default(monkeypatch):
    use_as_default(monkeypatch, "en", SMALL)


@pytest.mark.shared
@pytest.mark.filterwarnings("error::torchbertscore.BERTScoreWarning")
def test_the_default_of_each_script_tells_a_paraphrase_from_an_unrelated_sentence():
    for lang, (reference, *predictions) in SENTENCES.items():
        scorer = Scorer(lang=lang)  # which keeps the encoder loaded for the next language
        scores = scorer.score(predictions, [reference] * 2)
        paraphrase, unrelated = scores.f1.tolist()
        assert 0.99 > paraphrase > unrelated + 0.03 and not scores.is_unknown.any(), lang


@pytest.mark.shared
def test_multilingual_bert_refuses_those_scripts_unless_it_was_named():
    named, default = Scorer(MULTILINGUAL_BERT), Scorer(lang="de")
    for lang, (reference, _, unrelated) in SENTENCES.items():
        with pytest.raises(ValueError, match=f"pass lang='{lang}'"):
            default.score(unrelated, reference)
        with warnings.catch_warnings(action="ignore", category=BERTScoreWarning):
            assert f"pass lang='{lang}'" in str(named.score(unrelated, reference).warnings)
    assert not default.score([GERMAN, "A bridge."], [GERMAN, "今天下雨，所以桥关了。"]).warnings


def test_the_drop_ins_keep_multilingual_bert_and_refuse_no_language(monkeypatch):
    assert {lang2model[lang] for lang in (*SENTENCES, "chr")} == {MULTILINGUAL_BERT}
    monkeypatch.setitem(lang2model, "en", SMALL)
    assert BERTScorer(lang="en").score([GERMAN], [GERMAN])[2] == pytest.approx(1)


def test_a_script_that_no_default_has_is_refused(small_default):
    with pytest.raises(ValueError, match="lang is 'chr', and no default encoder has its script"):
        Scorer(lang="chr")
    with pytest.raises(ValueError, match=r"seem to be in 'chr'.* name a model that has"):
        Scorer().score("ᎣᏏᏲ ᏙᎯᏧ", "ᏣᎳᎩ ᎦᏬᏂᎯᏍᏗ")


def test_unknown_text_is_measured_by_its_characters():
    one_unknown_clause = f"It is so: {SENTENCES['km'][0]}"
    many_unknown_marks = "unbelievably 🎉 🎉 🎉"
    texts = [one_unknown_clause, many_unknown_marks, "🎉", "A bridge."]
    with pytest.warns(BERTScoreWarning, match="2 of 4 .* unknown"):
        assert Scorer(SMALL).score(texts, ["A river."] * 4).is_unknown.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("lang", "reference"),
    [
        ("de", GERMAN),
        ("de", "Der Hund läuft im Park."),
        ("fr", "le train de nuit pour la côte a été annulé à cause de la tempête"),
        ("ru", "Мост закрыт до понедельника, потому что вода стоит слишком высоко."),
        ("zh", "由于水位太高，这座桥将关闭到星期一。"),
        ("am", SENTENCES["am"][0]),
    ],
)
def test_the_first_update_names_the_lang_to_pass(lang, reference, small_default):
    metric = BERTScore()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"pass lang='{lang}'"):
            metric.update(["A bridge."], [reference])
    metric.update(["A bridge."], ["A bridge."])
    assert len(metric.scores()) == 1


def test_each_way_to_score_refuses_and_so_does_a_copy(small_default):
    for score in (
        bert_score,
        Scorer().score,
        Scorer().pairwise,
        Scorer(lang="en").score,
        BERTScore(),
        BERTScore().clone().update,
        pickle.loads(pickle.dumps(BERTScore())).update,
        lambda preds, target: BERTScoreReward()([preds], reference=[target]),
    ):
        with pytest.raises(ValueError, match="pass lang='de'"):
            score(GERMAN, GERMAN)


def test_a_default_nli_model_refuses_too_where_only_the_encoder_was_named(tmp_path):
    save_tiny("bert", tmp_path)
    with pytest.raises(ValueError, match=r"default for `entailment`.* pass lang='de'"):
        Scorer(tmp_path, num_layers=1, entailment=True).score(GERMAN, GERMAN)


@pytest.mark.shared
def test_the_nli_model_of_another_language_reads_it():
    scorer = Scorer(lang="de", entailment=True, support=True)
    assert scorer.settings.entailment == scorer.settings.support == MULTILINGUAL_NLI
    true = "Wegen des Hochwassers ist die Brücke bis Montag gesperrt."
    false = "Die Brücke bleibt bis Montag geöffnet, weil das Wasser nicht zu hoch steht."
    scores = scorer.score([true, false], [GERMAN] * 2, sources=[GERMAN] * 2)
    assert scores.is_contradicted.tolist() == [False, True]
    assert scores.support[0] > 0.5 > 0.1 > scores.support[1]


def test_a_named_model_only_warns(small_default):
    with pytest.warns(BERTScoreWarning, match="seem to be in 'de'.* pass lang='de'"):
        assert Scorer(SMALL).score(GERMAN, GERMAN).mean() == pytest.approx(1)


def test_a_short_first_reference_puts_off_the_refusal_but_a_run_never_ends_late(small_default):
    metric = BERTScore()
    metric.update("Ja.", "Ja.")
    with pytest.raises(ValueError, match="pass lang='de'"):
        metric.update([GERMAN] * 2, [GERMAN, "Der Hund läuft im Park."])
    metric.update(sentences(16, 0), sentences(16, 1))
    metric.update([GERMAN], [GERMAN])
    assert len(metric.scores()) == 18


GERMANS = [GERMAN.replace("Montag", f"zum {day}. Mai") for day in range(1, 17)]


def test_each_dataloader_is_judged_until_training_has_begun(small_default):
    def of(texts):
        return DataLoader(
            [{"pred": t, "refs": [t], "group": "a"} for t in texts], 16, collate_fn=collate
        )

    english, german, module = of(sentences(16, 0)), of(GERMANS), Module(BERTScore())
    with pytest.raises(ValueError, match="pass lang='de'"):
        fit(module, validation=[english, german])
    assert module.global_step == 0
    trainer = fit(module, validation=english, epochs=1)
    trainer.test(module, german, verbose=False)
    with pytest.warns(BERTScoreWarning, match="seem to be in 'de'"):
        assert module.bertscore.scores().references == [[text] for text in GERMANS]


def test_a_scorer_judges_each_call_that_has_enough_references(small_default):
    scorer = Scorer()
    scorer.score(sentences(16, 0), sentences(16, 1))
    for score in (scorer.score, scorer.pairwise):
        with pytest.raises(ValueError, match="pass lang='de'"):
            score(GERMANS, GERMANS)
    with pytest.warns(BERTScoreWarning, match="seem to be in 'de'"):
        assert scorer.score(GERMAN, GERMAN).mean() == pytest.approx(1)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_references_of_unknown_characters_are_refused_but_a_few_are_not(batch_size, small_default):
    emoji, metric = ["🎉", "🙏 🙏", "😭", "🔥 ok 🔥 🔥"], BERTScore()
    with pytest.raises(
        ValueError, match=r"mostly of characters .* one unknown token; name a model"
    ):
        for texts in batches(emoji, batch_size):
            metric.update(texts, texts)
    for metric, texts in ((BERTScore(), emoji[:3] + sentences(13, 0)), (BERTScore(SMALL), emoji)):
        for batch in batches(texts, batch_size):
            metric.update(batch, batch)
        assert metric.update_count == len(texts) // batch_size


def test_a_default_model_is_refused_at_once_if_no_language_can_be_told(small_default, monkeypatch):
    monkeypatch.setattr("py3langid.langid.MODEL_FILE", "missing")
    reload_languages_at_each_use(monkeypatch)
    with pytest.raises(OSError, match="name the model"), warnings.catch_warnings(action="ignore"):
        BERTScore().update(GERMAN, GERMAN)


@pytest.mark.parametrize("kind", ENGLISH)
def test_code_names_and_shorthand_are_never_refused(kind, small_default):
    texts = ENGLISH[kind]
    BERTScore().update(texts, texts)
    for text in texts:
        BERTScore().update(text, text)
        assert not any(would_refuse(SMALL, [t]) for t in (text.lower(), text.upper())), text


def batches(texts, size):
    return [texts[start : start + size] for start in range(0, len(texts) - size + 1, size)]


def lines(name):
    return (DATA / "text" / name).read_text(encoding="utf-8").splitlines()


@pytest.mark.shared
def test_real_references_are_refused_only_in_a_language_that_the_default_lacks():
    fields = {
        "wmt16-da": "reference",
        "wmt17-da": "reference",
        "wmt21-ted-mqm": "reference",
        "qags": "prediction",
        "summeval": "prediction",
        "e2e-train": "target",
        "e2e-validation": "source",
    }
    english = [
        row[key] for name, key in fields.items() for row in read_rows(DATA / f"{name}.jsonl")
    ]
    english += lines("generaltest2022.zh-en.ref.A.en") + lines("newstest2017-ruen-ref.en")
    found = {"en": list(dict.fromkeys(english)), "fi": lines("newstest2017-enfi-ref.fi")[:300]}
    for row in read_rows(DATA / "multilingual.jsonl"):
        found.setdefault(row["lang"], []).append(row["reference"])
    for model, known in (("roberta-large", "en"), ("bert-base-chinese", "zh")):
        for lang, texts in found.items():
            texts = texts if lang == known else texts[:300]
            refused = {n: [would_refuse(model, b) for b in batches(texts, n)] for n in (1, 4, 16)}
            print(model, lang, {n: f"{sum(each)} of {len(each)}" for n, each in refused.items()})
            if lang == known:
                assert not any(map(any, refused.values()))
            else:
                assert all(refused[16])
