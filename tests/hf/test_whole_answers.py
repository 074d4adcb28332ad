"""The answer that `attach` scores is the model's whole answer, to the right prompt."""

import json
import random

import pytest
import torch
import transformers as hf

from tests import trainers
from tests.internals.text import use_as_default
from tests.support import SMALL, SMALL_NLI, assert_close
from tests.trainers import (
    ANSWERS,
    COUNT,
    END,
    LABELS,
    PROMPTS,
    ROWS,
    SOURCES,
    causal_trainer,
    chat_dataset,
    encode,
    one_at_a_time,
    reciting,
    text_seq2seq_trainer,
    trl_trainer,
)
from torchbertscore import BERTScore, BERTScoreWarning
from torchbertscore.hf import attach, generate

F1, CUT, EXAMPLES = (f"eval_bertscore_{name}" for name in ("f1", "cut", "examples"))
ENDLESS = {"suppress_tokens": [0, 1, *range(END, END + 4)]}

pytestmark = pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")


def evaluate(trainer, **options):
    metric = attach(trainer, BERTScore(SMALL), **options)
    return trainer.evaluate(), metric.scores()


def stripped(scores):
    return [text.strip() for (text,) in scores.references]


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("prompt_opens", [False, True])
def test_a_perfect_reasoning_model_scores_1(tmp_path, is_special, prompt_opens):
    words = trainers.tokenizer()
    words.add_tokens(["<think>", "</think>"], special_tokens=is_special)
    texts = []
    # The first block ends past the first try's 32 tokens, and the second just before it.
    for prompt, answer, steps in zip(
        PROMPTS[:2], ("north song a", "the nine a"), (50, 29), strict=True
    ):
        start = words.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        texts.append(words.encode(f"{start} <think> {'slowly ' * steps} </think> {answer} <end>"))
    if prompt_opens:
        words.chat_template = trainers.TEMPLATE.replace("<assistant> ", "<assistant> <think> ")
    trainer = causal_trainer(tmp_path, trainers.llama(vocab_size=END + 6))
    trainer.processing_class = words
    rows = [{"prompt": PROMPTS[0], "reference": "north song a"}]
    rows += [{"prompt": PROMPTS[1], "reference": "the nine a"}]
    options = {"dataset": rows, "logits_processor": reciting(texts)}
    found, scores = evaluate(trainer, **options)
    assert scores.predictions == ["north song a", "the nine a"] and found[CUT] == 0
    assert_close(found[F1], 1.0)
    found, scores = evaluate(trainer, max_new_tokens=9, **options)  # the user's own limit holds
    assert scores.predictions == ["", ""] and found[CUT] == 1
    (text,) = generate(trainer.model, words, PROMPTS[:1], logits_processor=reciting(texts))
    assert text.rpartition("</think>")[2].strip() == "north song a"


def test_a_block_that_never_closes_ends_at_the_stated_limit(tmp_path):
    words, model = trainers.tokenizer(), trainers.gpt2(vocab_size=END + 5, n_positions=9000)
    words.add_tokens(["<think>"])
    trainer, limits = causal_trainer(tmp_path, model), []
    trainer.processing_class = words

    def think_on(input_ids, max_new_tokens, **_):
        limits.append(max_new_tokens)
        return torch.tensor([[*input_ids[0], END + 4, *[2] * (max_new_tokens - 1)]])

    model.generate = think_on
    found, scores = evaluate(trainer, dataset=ROWS[:1])
    assert limits == [1, 32, 1024 + 4096] and found[CUT] == 1 and scores.predictions == [""]


@pytest.mark.parametrize(
    ("options", "tries"),
    [
        ({}, [1024, 32, 2048, 1024]),
        # Sampling again would favour short answers, and a limit changes the best beam.
        ({"do_sample": True}, [2048, 1024]),
        ({"num_beams": 2}, [2048, 1024]),
    ],
    ids=str,
)
def test_a_runaway_ends_at_the_default_limit_and_a_long_reference_raises_only_its_own(
    tmp_path, options, tries
):
    trainer, limits = causal_trainer(tmp_path, trainers.gpt2(n_positions=3000)), []

    def run_away(input_ids, max_new_tokens, **_):
        limits.append(max_new_tokens)
        return torch.tensor([[*input_ids[0], *[2] * max_new_tokens]])

    trainer.model.generate = run_away
    rows = [{"prompt": "the", "reference": "nine " * length} for length in (1, 300)]
    with pytest.warns(BERTScoreWarning, match="2 of 2 answers had not ended within 1024 tokens"):
        found, scores = evaluate(trainer, dataset=rows, **options)
    assert [len(text.split()) for text in scores.predictions] == [1024, 2048]
    assert found[CUT] == 1 and limits == [1, *tries]


def test_the_models_max_length_holds(tmp_path):
    rows = [{"prompt": source, "reference": "nine"} for source in SOURCES[:4]]
    rows[2]["reference"] = "nine " * 60
    trainer = text_seq2seq_trainer(tmp_path, trainers.t5(), trainers.dataset())
    trainer.model.generation_config.max_length = 50
    _, scores = evaluate(trainer, dataset=rows, **ENDLESS)
    assert [len(text.split()) for text in scores.predictions] == [49] * 4


def test_a_forced_end_token_and_a_full_context_count_as_cut(tmp_path):
    model = trainers.bart()
    model.generation_config.update(forced_eos_token_id=1, max_length=6)
    no_end = {"bad_words_ids": [[token] for token in (0, *range(END, END + 4))], "min_length": 6}
    trainer = text_seq2seq_trainer(tmp_path, model, trainers.dataset())
    assert evaluate(trainer, **no_end)[0][CUT] == 1
    assert evaluate(trainer, sequence_bias={(1,): 1e4})[0][CUT] == 0

    texts = ["the a", "river a", "bridge a", "council a"]
    rows = [{"prompt": text, "reference": "nine"} for text in texts]
    recite = reciting([[*encode(text), 5, 1] for text in texts[1:]] + [[*encode("the a"), 5]])
    trainer = causal_trainer(tmp_path, trainers.gpt2(n_positions=16))
    found, scores = evaluate(trainer, dataset=rows, logits_processor=recite)
    assert found[CUT] == 0.25 and len(scores.predictions[0].split()) == 14


def test_the_keywords_of_seq2seq_trainers_evaluate_hold_for_that_call(tmp_path):
    model = trainers.t5()
    trainer = text_seq2seq_trainer(tmp_path, model, trainers.dataset(), generation_num_beams=2)
    metric = attach(trainer, BERTScore(SMALL), max_new_tokens=3)
    expected = one_at_a_time(model, SOURCES, num_beams=4, max_length=8, max_new_tokens=None)
    for dataset in (None, {"named": trainers.dataset()}):
        trainer.evaluate(dataset, num_beams=4, max_length=8)
        assert metric.scores().predictions == expected
    trainer.evaluate()
    usual = one_at_a_time(model, SOURCES, num_beams=2, max_new_tokens=3)
    assert metric.scores().predictions == usual != expected
    with pytest.raises(TypeError, match="did you mean 'num_beams'"):
        trainer.evaluate(trainers.dataset(), num_beam=4)


@pytest.mark.parametrize(
    ("kind", "labels_of", "options_of"),
    [
        (
            hf.M2M100ForConditionalGeneration,
            lambda language, ids: [language, *ids, 1],
            lambda language: {"forced_bos_token_id": language},
        ),
        (
            hf.MBartForConditionalGeneration,
            lambda language, ids: [*ids, 1, language],
            lambda language: {"decoder_start_token_id": language},
        ),
        (
            hf.BartForConditionalGeneration,
            lambda language, ids: [END + 1, language, *ids, 1],
            lambda language: {"decoder_input_ids": torch.tensor([[1, END + 1, language]])},
        ),
    ],
    ids=["first", "last", "two"],
)
def test_each_rows_language_is_forced(tmp_path, kind, labels_of, options_of):
    words, model = trainers.tokenizer(), trainers.bart(kind, vocab_size=END + 6)
    words.add_tokens(["__de__", "__fr__"], special_tokens=True)
    languages = [END + 4 + row % 2 for row in range(COUNT)]
    if kind is hf.M2M100ForConditionalGeneration:
        model.generation_config.forced_bos_token_id = END + 4
    rows = [
        row | {"labels": labels_of(language, row["labels"])}
        for row, language in zip(trainers.dataset(), languages, strict=True)
    ]

    def alone(row, language):
        ids = torch.tensor([row["input_ids"]])
        options = {"max_new_tokens": 6, "eos_token_id": [1, END]} | options_of(language)
        return words.decode(model.eval().generate(ids, **options)[0], skip_special_tokens=True)

    _, scores = evaluate(text_seq2seq_trainer(tmp_path, model, rows, words), max_new_tokens=6)
    assert scores.predictions == list(map(alone, rows, languages)) and stripped(scores) == LABELS
    assert scores.predictions != [alone(row, END + 4) for row in rows]


def test_m2m100s_own_tokenizer_gives_the_language_and_leaves_it_out_of_the_text(tmp_path):
    names = ["<pad>", "</s>", "<s>", "<unk>", *(f"\u2581{word}" for word in ("the", "river", "a"))]
    (tmp_path / "vocab.json").write_text(json.dumps({name: k for k, name in enumerate(names)}))
    pieces = hf.utils.cached_file("google-t5/t5-small", "spiece.model")
    words = hf.M2M100Tokenizer(tmp_path / "vocab.json", pieces, tgt_lang="fr")
    model = trainers.bart(hf.M2M100ForConditionalGeneration, vocab_size=len(names) + 100)
    model.generation_config.forced_bos_token_id = words.get_lang_id("de")
    rows = [dict(words("the river", text_target="the river the"))]
    trainer, given = text_seq2seq_trainer(tmp_path, model, rows, words), []
    trainer.model.get_decoder().embed_tokens.register_forward_hook(
        lambda _, ids, y: given.append(ids[0])
    )
    _, scores = evaluate(trainer, max_new_tokens=2)
    assert given[-1].tolist() == [[words.get_lang_id("fr")]]
    assert stripped(scores) == ["the river the"] and "__" not in scores.predictions[0]


def test_labels_with_the_unknown_token_need_raw_references(tmp_path):
    words, rows = trainers.tokenizer(), trainers.dataset()
    words.unk_token = "<unk>"
    rows[3]["labels"] = words.encode("the 東京")
    with pytest.raises(ValueError, match=r"eval_dataset\[3\] hold the unknown token.*'references'"):
        evaluate(text_seq2seq_trainer(tmp_path, trainers.bart(), rows, words))
    rows[3]["references"] = ["the 東京"]
    trainer = text_seq2seq_trainer(tmp_path, trainers.bart(), rows, words)
    _, scores = evaluate(trainer, max_new_tokens=2)
    assert stripped(scores) == [*LABELS[:3], "the 東京", *LABELS[4:]]


def masked_end(row):
    """The end token is the padding too, so it is masked. A token with no text follows it."""
    ids, labels = [*row["input_ids"], END + 1], [*row["labels"][:-1], -100, END + 1]
    return {"input_ids": ids, "labels": labels, "attention_mask": [t != END for t in ids]}


def sharegpt(source, label):
    return [{"from": "human", "value": source}, {"from": "gpt", "value": label}]


@pytest.mark.parametrize(
    "rows",
    [
        list(map(masked_end, chat_dataset())),
        [{"conversations": p + a} for p, a in zip(PROMPTS, ANSWERS, strict=True)],
        [{"conversations": chat} for chat in map(sharegpt, SOURCES, LABELS)],
    ],
    ids=["masked end", "conversations", "sharegpt"],
)
def test_rows_that_only_look_packed_are_read(tmp_path, rows):
    trainer = causal_trainer(tmp_path)
    _, scores = evaluate(trainer, dataset=rows, max_new_tokens=6)
    assert scores.predictions == one_at_a_time(trainer.model) and stripped(scores) == LABELS


def test_a_real_tokenizers_masked_end_and_merged_tokens_are_read_as_they_were_trained(tmp_path):
    words = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    trainer = causal_trainer(tmp_path, trainers.gpt2(vocab_size=len(words), eos_token_id=50256))
    trainer.processing_class = words

    def row(before, after, **columns):
        before, after = words.encode(before), words.encode(after)
        labels = [-100 if token == words.eos_token_id else token for token in after]
        return {"input_ids": before + after, "labels": [-100] * len(before) + labels} | columns

    rows = [
        row("Capital:", " Paris<|endoftext|>\n"),
        row("Capital:", " Rome", prompt="Capital: ", completion="Rome"),  # the space has merged
        row("Capital: It is", " Oslo", prompt="Capital:", completion=" It is Oslo"),
        row("Capital:", "\nAnswer: Bern", prompt="Capital:", completion=" Bern"),
        {"prompt": "Capital:", "chosen": "Capital: Riga", "rejected": "Capital: no"},
    ]
    _, scores = evaluate(trainer, dataset=rows, max_new_tokens=3)
    assert stripped(scores) == ["Paris", "Rome", "Oslo", "Answer: Bern", "Riga"]
    prompts = ["Capital:", "Capital:", "Capital: It is", "Capital:", "Capital:"]
    assert scores.predictions == generate(trainer.model, words, prompts, max_new_tokens=3)


def test_max_examples_takes_a_sample_of_a_stream_and_the_count_is_logged(tmp_path):
    trainer = causal_trainer(tmp_path)
    _, listed = evaluate(trainer, dataset=ROWS, max_examples=4, max_new_tokens=6)
    for stream in (trainers.Stream(ROWS), iter(ROWS)):
        found, scores = evaluate(trainer, dataset=stream, max_examples=4, max_new_tokens=6)
        assert scores.ids == listed.ids != [0, 1, 2, 3] and found[EXAMPLES] == 4
        assert scores.predictions == listed.predictions


def test_a_set_is_read_as_it_is_at_each_evaluation(tmp_path):
    trainer = causal_trainer(tmp_path, None, chat_dataset()[:3])
    metric = attach(trainer, BERTScore(SMALL), max_new_tokens=2)
    assert trainer.evaluate()[EXAMPLES] == 3
    trainer.eval_dataset[:] = chat_dataset()[4:]
    assert trainer.evaluate()[EXAMPLES] == 7 and stripped(metric.scores()) == LABELS[4:]


def test_a_set_that_draws_random_numbers_gives_the_same_rows_each_time(tmp_path):
    class Drawing:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return random.choice(ROWS)

    trainer, found = causal_trainer(tmp_path), []
    metric = attach(trainer, BERTScore(SMALL), dataset=Drawing(), max_new_tokens=2)
    for seed in (1, 2):
        random.seed(seed)
        trainer.evaluate()
        found.append(stripped(metric.scores()))
    assert found[0] == found[1] and len(set(found[0])) > 2


def test_a_row_that_the_metric_will_refuse_is_named_in_attach(tmp_path):
    trainer = causal_trainer(tmp_path)
    rows = [*ROWS[:2], {"prompt": "the", "reference": "nine " * 2000}]
    with pytest.raises(ValueError, match=r"dataset\[2\] can't be scored"):
        attach(trainer, BERTScore(SMALL, long_text="error"), dataset=rows)
    rows = [ROWS[0], {"prompt": [{"role": "user", "content": " "}], "reference": "nine"}]
    with pytest.raises(ValueError, match=r"dataset\[1\] can't be scored.*source"):
        attach(trainer, BERTScore(SMALL, support=SMALL_NLI), dataset=rows)


def test_lang_chooses_the_default_metrics_encoder(tmp_path):
    rows = [{"prompt": "the", "reference": "Der Fluss ist breit."}]
    metric = attach(causal_trainer(tmp_path), lang="de", dataset=rows)
    assert metric.scorer.signature == BERTScore(lang="de").scorer.signature


def test_each_sets_language_is_judged_before_it_is_answered(tmp_path, monkeypatch):
    use_as_default(monkeypatch, "en", SMALL)
    texts = {
        "en": "The bridge will stay closed for {} days, because the water is too high.",
        "de": "Die Brücke bleibt für {} Tage geschlossen, weil das Wasser zu hoch steht.",
    }
    sets = {
        lang: [{"prompt": "the", "reference": text.format(days)} for days in range(2, 20)]
        for lang, text in texts.items()
    }
    with pytest.raises(ValueError, match=r"dataset\['de'\] can't be scored.*lang='de'"):
        attach(causal_trainer(tmp_path), dataset=sets)
    trainer = causal_trainer(tmp_path, remove_unused_columns=False)
    attach(trainer, dataset=sets["en"], max_new_tokens=2)
    assert F1 in trainer.evaluate()
    later = [chat_dataset()[0] | {"references": [row["reference"]]} for row in sets["de"]]
    with pytest.warns(BERTScoreWarning, match="has no BERTScore.*lang='de'"):
        assert F1 not in trainer.evaluate(later)


@pytest.mark.slow
def test_hyperparameter_search_keeps_its_default_objective(tmp_path):
    def search(wanted, **options):
        trainer = hf.Trainer(
            args=trainers.arguments(tmp_path, max_steps=2, eval_strategy="steps", eval_steps=2),
            model_init=lambda: trainers.llama(),
            data_collator=trainers.pad,
            train_dataset=chat_dataset(),
            eval_dataset=chat_dataset(),
            processing_class=trainers.tokenizer(),
        )
        if wanted:
            extra = {"count": lambda predictions, references: len(predictions)}
            attach(trainer, BERTScore(SMALL), extra_metrics=extra, max_length=16)
        rates = iter([1e-9, 0.02])
        space = lambda trial: {"learning_rate": next(rates)}  # noqa: E731
        best = trainer.hyperparameter_search(space, n_trials=2, backend="optuna", **options)
        return best.run_id, best.objective

    assert search(True) == search(False) and search(False)[0] == "1"
    assert search(True, compute_objective=lambda figures: figures["eval_count"])[1] == COUNT


@pytest.mark.stacks
def test_lora_in_bfloat16_with_float32_norms_runs_under_the_trainers_autocast(tmp_path):
    import peft

    model = trainers.llama().to(torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float()
    found, scores = evaluate(
        causal_trainer(tmp_path, model, bf16=True), max_new_tokens=6, batch_size=1
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert scores.predictions == one_at_a_time(model) and found[EXAMPLES] == COUNT


LONG = ["the", "a river " * 5, "bridge", "north song " * 6]


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("kind", "as_chats", "options"),
    [
        ("SFT", True, {}),
        ("SFT", False, {}),
        ("SFT", False, {"truncation_mode": "keep_end"}),
        ("DPO", False, {}),
    ],
)
def test_rows_that_trl_has_dropped_or_cut_are_scored_whole(tmp_path, kind, as_chats, options):
    prompts = [[{"role": "user", "content": text}] for text in LONG] if as_chats else LONG
    answers = ANSWERS if as_chats else [f" {label}" for label in LABELS]
    column, more = ("completion", {}) if kind == "SFT" else ("chosen", {"rejected": " of"})
    rows = [{"prompt": p, column: a} | more for p, a in zip(prompts, answers, strict=False)]
    trainer = trl_trainer(kind, tmp_path, rows, max_length=8, **options)
    assert len(trainer.eval_dataset) == (4 if options else 2)
    found, scores = evaluate(trainer, max_new_tokens=6)
    assert found[EXAMPLES] == 4 and stripped(scores) == LABELS[:4]
    assert scores.predictions == one_at_a_time(trainer.model, prompts)
    trainer.eval_dataset = trainer.eval_dataset.select([0])  # the user's own choice stands
    assert trainer.evaluate()[EXAMPLES] == 1


@pytest.mark.stacks
def test_rows_that_trl_has_lost_are_an_error(tmp_path):
    from datasets import Dataset

    rows = [{"prompt": text, "completion": " nine"} for text in LONG]
    stream = Dataset.from_list(rows).to_iterable_dataset()
    with pytest.raises(ValueError, match="drops rows of the stream"):
        evaluate(trl_trainer("SFT", tmp_path, stream, max_length=8))
    assert evaluate(trl_trainer("SFT", tmp_path, stream), max_new_tokens=2)[0][EXAMPLES] == 4
    with pytest.raises(ValueError, match=r"has cut eval_dataset\[\d+\] at its max_length of 8"):
        evaluate(trl_trainer("SFT", tmp_path, chat_dataset(), max_length=8))
