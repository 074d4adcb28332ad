"""transformers' trainers around tiny random models, and their predictions made without them."""

import torch
import transformers as hf

from tests.support import WORDS, sentences

VOCABULARY = ["", "", *WORDS]  # padding, the end of a text, then the words
COUNT = 11
SOURCES = [text.rstrip(".") for text in sentences(COUNT, 1, longest=5)]
LABELS = [text.rstrip(".") for text in sentences(COUNT, 2, longest=6)]
SOURCES[-1], LABELS[-1] = SOURCES[0], LABELS[0]  # a real repeat, which is no padding


def encode(text):
    return [VOCABULARY.index(word) for word in text.split()]


def decode(ids):
    return " ".join(VOCABULARY[token] for token in ids if token > 1)


def dataset(labels=LABELS):
    pairs = zip(SOURCES, labels, strict=False)
    return [{"input_ids": encode(source), "labels": encode(label)} for source, label in pairs]


def pad(rows):
    def stack(key, value):
        tensors = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value)

    ids = stack("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": stack("labels", -100)}


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(
        vocab_size=len(VOCABULARY), decoder_start_token_id=0, initializer_factor=4.0, **sizes
    )
    return hf.T5ForConditionalGeneration(config).eval()


def generated(model):
    options = {"max_length": 8, "do_sample": False}
    return [decode(model.generate(torch.tensor([encode(s)]), **options)[0]) for s in SOURCES]


def arguments(folder, **options):
    defaults = {"per_device_eval_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
    defaults |= {"report_to": "none", "save_strategy": "no", "generation_max_length": 8}
    return hf.Seq2SeqTrainingArguments(str(folder), **defaults | options)


def seq2seq_trainer(folder, **options):
    return hf.Seq2SeqTrainer(
        t5(),
        arguments(folder, predict_with_generate=True, **options),
        data_collator=pad,
        train_dataset=dataset(),
        eval_dataset=dataset(),
    )
