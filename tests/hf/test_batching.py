import random

import pytest
import torch

from tests import trainers
from tests.hf import media
from tests.support import SMALL, WORDS
from tests.trainers import END, batches_seen, encode, llama, one_at_a_time, tokenizer
from torchbertscore import BERTScore
from torchbertscore.hf import attach, generate

VOCABULARY = 4000  # as in real models, the logits are most of what an evaluation holds
LIMITS = {"max_new_tokens": 6, "suppress_tokens": list(range(END + 4, VOCABULARY))}

pytestmark = pytest.mark.filterwarnings("ignore::torchbertscore.BERTScoreWarning")


def texts(lengths, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


PROMPTS, ANSWERS = texts([3, 4, 5, 6] * 15), texts([20, 24, 22] * 20, 1)


def trainer_of(folder, model=None, prompts=PROMPTS, answers=ANSWERS, **options):
    """Its own evaluation has batches of 4."""
    model = model or llama(vocab_size=VOCABULARY)
    rows = []
    for prompt, answer in zip(map(encode, prompts), map(encode, answers), strict=True):
        if model.config.is_encoder_decoder:
            rows.append({"input_ids": prompt, "labels": answer})
        else:
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return trainers.text_seq2seq_trainer(folder, model, rows, **options)


def evaluate(trainer, largest=99, **options):
    """The answers, and the size of each batch."""
    metric = attach(trainer, BERTScore(SMALL), **options)
    seen = batches_seen(trainer.model, largest)
    trainer.evaluate()
    del trainer.model.generate
    return metric.scores().predictions, list(map(len, seen))


def peak_memory(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize("make", [llama, trainers.bart])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_batches_grow_within_the_memory_of_the_trainers_own_evaluation(tmp_path, make, options):
    model, options = make(vocab_size=VOCABULARY), LIMITS | options
    trainer = trainer_of(tmp_path, model)
    own = peak_memory(trainer.evaluate)
    answers, sizes = evaluate(trainer, **options)
    assert answers == one_at_a_time(model, PROMPTS, **options) and len(set(answers)) > 2
    assert max(sizes) >= 12 and sum(sizes) == len(PROMPTS)
    assert not model.get_output_embeddings()._forward_hooks
    options["batch_size"] = max(sizes)
    assert peak_memory(lambda: generate(model, tokenizer(), PROMPTS, **options)) < own


def test_a_given_batch_size_holds_and_a_batch_that_is_too_large_is_halved(tmp_path):
    trainer = trainer_of(tmp_path)
    expected, sizes = evaluate(trainer, **LIMITS)
    assert evaluate(trainer, batch_size=5, **LIMITS) == (expected, [5] * 12)
    answers, halved = evaluate(trainer, largest=sizes[0] - 1, **LIMITS)
    assert answers == expected and max(halved) == sizes[0] // 2


def test_without_logits_short_prompts_fill_the_memory_that_the_longest_need(tmp_path):
    """A fused loss, such as TRL's, never calls the model's head."""
    model = llama()
    model.get_output_embeddings = lambda: None
    prompts = texts([100] * 4 + [20] * 40)
    answers, sizes = evaluate(trainer_of(tmp_path, model, prompts, ["a"] * 44), max_new_tokens=6)
    assert answers == one_at_a_time(model, prompts) and sizes[0] == 4 and sizes[1] >= 16


def test_rows_with_similar_answers_share_a_batch(tmp_path):
    prompts, answers = [f"{word} north" for word in WORDS[:8]], texts([2, 20] * 4)
    trainer = trainer_of(tmp_path, llama(), prompts, answers)
    wholes = [[*encode(f"{p} {a}"), 1] for p, a in zip(prompts, answers, strict=True)]
    metric = attach(trainer, BERTScore(SMALL), logits_processor=trainers.reciting(wholes))
    calls = []
    trainer.model.register_forward_hook(lambda *_: calls.append(None))
    trainer.evaluate()
    assert metric.scores().predictions == answers
    assert len(calls) == 2 + 21 + 3  # the loss, the long answers and the short ones


def test_training_is_the_same_and_is_not_compiled_again(tmp_path):
    options = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 1}
    models, graphs = [], []
    for wanted in (False, True):
        trainer = trainer_of(tmp_path, None, PROMPTS[:8], ANSWERS[:8], **options)
        if wanted:
            attach(trainer, BERTScore(SMALL), do_sample=True, **LIMITS)
        trainer.train()
        models.append(trainer.model)
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    head = trainer.model.get_output_embeddings()
    head.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    trainer.evaluate()
    count = len(graphs)
    trainer.evaluate()
    assert len(graphs) == count > 0


def test_media_keep_the_trainers_batch_size(tmp_path):
    rows = [media.caption_row(0) | {"labels": encode(answer)} for answer in ANSWERS[:20]]
    trainer = media.feature_trainer(tmp_path, media.captioner(), tokenizer(), rows)
    attach(trainer, BERTScore(SMALL), max_new_tokens=2)
    sizes = []
    trainer.model.encoder.register_forward_hook(lambda _, x, y: sizes.append(len(y[0])))
    trainer.evaluate()
    assert sizes == [4] * 10  # for the loss, and for the answers
