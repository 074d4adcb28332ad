"""transformers' trainers around tiny random models, and their predictions made without them."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import WORDS, assert_close, sentences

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


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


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


def generated(model, **options):
    options |= {"max_length": 8, "do_sample": False}
    return [decode(model.generate(torch.tensor([encode(s)]), **options)[0]) for s in SOURCES]


TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
PROMPTS = [[{"role": "user", "content": source}] for source in SOURCES]
ANSWERS = [[{"role": "assistant", "content": label}] for label in LABELS]
ROWS = [{"prompt": p, "completion": a} for p, a in zip(PROMPTS, ANSWERS, strict=True)]
END = len(VOCABULARY)  # the template's end of turn, which the model's own config does not know


def tokenizer():
    """It has the ids of `encode`, and after them the template's tokens."""
    marks = ["<end>", "<user>", "<assistant>", "<unk>"]
    names = ["<pad>", "</s>", *WORDS, *marks]
    backend = Tokenizer(models.WordLevel({name: k for k, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE
    )
    made.add_special_tokens({"additional_special_tokens": marks})
    return made


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    ids = {"vocab_size": END + 4, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    defaults = {"num_attention_heads": 2, "initializer_range": 0.5, "attention_dropout": 0.2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | ids | defaults | options))


def one_at_a_time(model, prompts=PROMPTS, **options):
    """The answers that transformers gives to each prompt alone."""
    words, answers = tokenizer(), []
    options = {"max_new_tokens": 6, "eos_token_id": [1, END], "do_sample": False} | options
    for prompt in prompts:
        if not isinstance(prompt, str):
            prompt = words.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        ids = torch.tensor([words.encode(prompt)])
        output = model.eval().generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), **options
        )
        start = 1 if model.config.is_encoder_decoder else ids.shape[1]
        answers.append(words.decode(output[0, start:], skip_special_tokens=True))
    return answers


def batches_seen(model, largest=99):
    """The masks that `generate` is given from now on. Larger batches run out of memory."""
    seen, real = [], model.generate

    def record(**inputs):
        if len(inputs["input_ids"]) > largest:
            raise torch.OutOfMemoryError("out of memory")
        seen.append(inputs["attention_mask"])
        return real(**inputs)

    model.generate = record
    return seen


def chat_dataset():
    """`ROWS` as ids, with a label for each token of the answer."""
    rows = []
    for source, label in zip(SOURCES, LABELS, strict=True):
        prompt, answer = [END + 1, *encode(source), END, END + 2], [*encode(label), END]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def causal_trainer(folder, model=None, eval_dataset=None, **options):
    return hf.Trainer(
        llama() if model is None else model,
        arguments(folder, **{"generation_max_length": None, "learning_rate": 0.02} | options),
        data_collator=pad,
        train_dataset=chat_dataset(),
        eval_dataset=chat_dataset() if eval_dataset is None else eval_dataset,
        processing_class=tokenizer(),
    )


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


def gpt2(**options):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    ids = {"vocab_size": END + 4, "eos_token_id": 1, "bos_token_id": 1}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | ids | options))


def bart(kind=hf.BartForConditionalGeneration, **options):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    sizes |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "vocab_size": END + 4}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1}  # it starts by ending
    model = kind(kind.config_class(**sizes | ids | {"bos_token_id": None} | options))
    model.generation_config.forced_eos_token_id = None
    return model


def reciting(texts):
    """A logits processor that makes a decoder go on with whichever of these ids it has begun."""

    def force(ids, scores):
        for row, logits in zip(ids.tolist(), scores, strict=True):
            while row[1:2] == row[:1]:  # padding on the left repeats the first token
                row = row[1:]
            text = next(text for text in texts if text[: len(row)] == row[: len(text)])
            logits[text[min(len(row), len(text) - 1)]] = 1e9
        return scores

    return hf.LogitsProcessorList([force])


def text_seq2seq_trainer(folder, model, rows, words=None, **options):
    """It generates only through `attach`."""
    return hf.Seq2SeqTrainer(
        model,
        arguments(folder, **{"generation_max_length": None} | options),
        data_collator=pad,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=words or tokenizer(),
    )


def trl_trainer(kind, folder, rows, model=None, processor=None, **options):
    import trl
    from datasets import Dataset

    defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 2}
    options = defaults | {"max_steps": 2, "learning_rate": 0.02} | options
    rows = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return getattr(trl, f"{kind}Trainer")(
        llama() if model is None else model,
        args=getattr(trl, f"{kind}Config")(str(folder), **options),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=processor or tokenizer(),
        **({"ref_model": llama()} if kind == "DPO" else {}),
    )


def extra_metrics():
    from torchmetrics.text import CHRFScore, ROUGEScore, WordErrorRate

    rouge = ROUGEScore(rouge_keys="rougeL")
    return {"chrf": CHRFScore(n_word_order=0), "wer": WordErrorRate(), "rouge": rouge}


def check_extra_metrics(found, scores):
    """What was logged for `extra_metrics` is what other libraries make of the saved answers."""
    import jiwer
    from rouge_score.rouge_scorer import RougeScorer
    from torchmetrics.functional.text import chrf_score

    answers, references = scores.predictions, [text for (text,) in scores.references]
    pairs = map(RougeScorer(["rougeL"]).score, references, answers)
    expected = {
        "eval_chrf": float(chrf_score(answers, scores.references, n_word_order=0)),
        "eval_wer": jiwer.wer(references, answers),
        "eval_rouge_rougeL_fmeasure": sum(p["rougeL"].fmeasure for p in pairs) / len(answers),
    }
    for key, value in expected.items():
        assert value > 0
        assert_close(found[key], value)
