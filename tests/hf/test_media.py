import weakref

import pytest
import torch

from tests import trainers
from tests.hf import media
from tests.support import ROOT, SMALL, assert_close, run, torchrun
from tests.trainers import COUNT, END, LABELS, SOURCES, trl_trainer
from torchbertscore import BERTScore
from torchbertscore.hf import attach, generate

STOPS = {"max_new_tokens": 6, "eos_token_id": [1, END]}

pytestmark = pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")


def evaluate(trainer, **options):
    metric = attach(trainer, BERTScore(SMALL), **options)
    return trainer.evaluate(), metric.scores()


def test_a_captioner_answers_as_it_does_alone_and_trains_as_without_attach(scorer, tmp_path):
    rows, words = list(map(media.caption_row, range(COUNT))), trainers.tokenizer()
    options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    plain = media.feature_trainer(tmp_path, media.captioner(), words, rows, **options)
    plain.train()
    trainer = media.feature_trainer(tmp_path, media.captioner(), words, rows, **options)
    metric = attach(trainer, BERTScore(SMALL), max_new_tokens=6)
    trainer.train()
    model = trainer.model
    assert all(map(torch.equal, plain.model.parameters(), model.parameters()))
    expected = media.from_features(model, words, rows, "pixel_values", **STOPS)
    assert metric.scores().predictions == expected and len(set(expected)) > 2
    assert_close(trainer.evaluate()["eval_bertscore_f1"], scorer.score(expected, LABELS).mean())
    batch = media.stack([{k: row[k] for k in ("pixel_values", "labels")} for row in rows])
    for prompts in (rows, batch, batch["pixel_values"]):
        assert generate(model, words, prompts, max_new_tokens=6) == expected
    raw = [{"pixel_values": row["pixel_values"], "references": ["a", "b"]} for row in rows]
    _, scores = evaluate(trainer, dataset=raw, max_new_tokens=6)
    assert scores.predictions == expected and scores.references == [["a", "b"]] * COUNT
    with pytest.raises(ValueError, match=r"prompts\[0\] holds no features.*'pixel_values'"):
        generate(model, words, ["a text"])


@pytest.mark.parametrize("is_stream", [False, True])
def test_media_stay_in_the_data_set_until_their_batch_comes(tmp_path, is_stream):
    alive, most = weakref.WeakValueDictionary(), []

    class Pictures:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            row = media.caption_row(range(40)[index] % COUNT)
            alive[len(most)] = row["pixel_values"]
            most.append(len(alive))
            return row

    model, words = media.captioner(), trainers.tokenizer()
    trainer = media.feature_trainer(tmp_path, model, words, [media.caption_row(0)])
    trainer.data_collator = lambda rows: {  # its tensor shares the row's memory, and keeps it alive
        "pixel_values": torch.from_numpy(rows[0]["pixel_values"])[None],
        "labels": torch.tensor([rows[0]["labels"]]),
    }
    dataset = trainers.Stream(Pictures()) if is_stream else Pictures()
    _, scores = evaluate(trainer, dataset=dataset, max_new_tokens=6)
    assert max(most) <= 6 and len(most) < 7 * 40  # a batch has 4, and a stream is read straight on
    assert scores.predictions == media.from_features(
        model, words, Pictures(), "pixel_values", **STOPS
    )


def test_a_stream_of_media_that_changes_its_order_is_refused_in_attach(tmp_path):
    class Turning(trainers.Stream):
        def __iter__(self):
            self.rows.append(self.rows.pop(0))
            return iter(self.rows)

    rows = list(map(media.caption_row, range(3)))
    trainer = media.feature_trainer(
        tmp_path, media.captioner(), trainers.tokenizer(), Turning(rows), max_steps=1
    )
    with pytest.raises(ValueError, match=r"eval_dataset\[0\] changed"):
        attach(trainer, BERTScore(SMALL))


def test_whisper_answers_in_each_rows_language_within_its_limits(tmp_path):
    model, processor = media.tiny_whisper()
    languages = [None, "de", "fr", "de"]
    rows = media.speech_rows(processor, languages)
    # As in the usual recipe, only the collator has the whole processor.
    trainer = media.feature_trainer(tmp_path, model, processor.feature_extractor, rows)
    trainer.data_collator = lambda batch: media.stack(batch)
    trainer.data_collator.processor = processor

    def alone(languages, **options):
        return [
            media.from_features(
                model, processor, [row], "input_features", language=name, **options
            )[0]
            for row, name in zip(rows, languages, strict=True)
        ]

    found, scores = evaluate(trainer, max_length=7)
    assert scores.predictions == alone(languages, max_length=7) != alone(["de"] * 4, max_length=7)
    assert [text for (text,) in scores.references] == LABELS[:4]
    assert found["eval_bertscore_cut"] == 1
    found, _ = evaluate(trainer, sequence_bias={(50257,): 1e4})
    assert found["eval_bertscore_cut"] == 0
    options = {"language": "it", "max_new_tokens": 5}
    assert generate(model, processor, rows, **options) == alone(["it"] * 4, max_new_tokens=5)
    assert (
        generate(model, processor, rows[1:2])
        == media.from_features(  # up to its 448 positions
            model, processor, rows[1:2], "input_features", language="de"
        )
    )


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 3.0}], ids=str)
def test_generate_takes_chats_with_images_in_each_form(tmp_path, options):
    model, processor = media.tiny_llava()
    rows = media.picture_rows([1, 2, 0, 1, 1])
    expected = media.from_pictures(model, processor, rows, **STOPS | options)
    others = [row | {"images": [media.picture(99)] * len(row["images"])} for row in rows]
    assert expected != media.from_pictures(model, processor, others, **STOPS | options)
    settings = processor.tokenizer.backend_tokenizer.to_str()
    for prompts in (rows, list(map(media.inline, rows))):
        assert generate(model, processor, prompts, max_new_tokens=6, **options) == expected
    assert processor.tokenizer.backend_tokenizer.to_str() == settings
    rows[0]["images"][0].save(tmp_path / "a.png")
    parts = [{"type": "image", "text": None}, {"type": "text", "text": SOURCES[0]}]
    row = {"messages": [{"role": "user", "content": parts}], "image": str(tmp_path / "a.png")}
    assert generate(model, processor, [row], max_new_tokens=6, **options) == expected[:1]


def test_bad_media_are_refused_with_their_row():
    model, processor = media.tiny_llava()
    (row,) = media.picture_rows([1])
    sound = [{"role": "user", "content": [{"type": "audio", "audio": [0.0]}]}]
    for tokenizer, prompt, message in (
        (trainers.tokenizer(), row, "the model's processor in place of its tokenizer"),
        (
            processor,
            row | {"prompt": media.inline(row)},
            "has 1 images, and its prompt has 0 places",
        ),
        (processor, sound, "only text and images"),
    ):
        with pytest.raises(ValueError, match=rf"prompts\[0\] .*{message}"):
            generate(model, tokenizer, [prompt])


@pytest.mark.stacks
@pytest.mark.parametrize("as_messages", [False, True])
def test_sft_trainer_scores_chats_with_images_and_trains_as_without_attach(tmp_path, as_messages):
    rows = given = media.picture_rows([1, 2, 1, 1, 1])
    if as_messages:
        given = [{"messages": r["prompt"] + r["completion"], "images": r["images"]} for r in rows]
    models = []
    for wanted in (False, True):
        trainer = trl_trainer("SFT", tmp_path, given, *media.tiny_llava(), eval_steps=1)
        if wanted:
            metric = attach(trainer, BERTScore(SMALL), max_new_tokens=6)
        trainer.train()
        models.append(trainer.model)
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    expected = media.from_pictures(trainer.model, trainer.processing_class, rows, **STOPS)
    assert metric.scores().predictions == expected and metric.scores().sources == SOURCES[:5]
    assert metric.scores().references == [[label] for label in LABELS[:5]]


@pytest.mark.stacks
@pytest.mark.parametrize("ranks", [1, 2])
def test_real_models_answer_as_transformers_does_one_row_at_a_time(tmp_path, ranks):
    launcher = torchrun(ranks) if ranks > 1 else []
    out = run(*launcher, ROOT / "tests" / "programs" / "media_ranks.py", tmp_path)
    assert out.count("the answers agree") == ranks
