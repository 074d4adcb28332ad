"""transformers' `Seq2SeqTrainer`, with BERTScore in `compute_metrics`."""

from typing import Any

from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    EvalPrediction,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)
from weather import make_examples

from torchbertscore import BERTScore

tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
train, validation = make_examples(16, seed=1), make_examples(8, seed=2)
bertscore = BERTScore("distilbert-base-uncased", decode_with=tokenizer)


def compute_metrics(output: EvalPrediction) -> dict[str, float]:
    # The Trainer gives every rank all predictions. With ids each counts once, and the ranks
    # share the work. Raw references are better than labels, which lose text when decoded.
    references = [example["references"] for example in validation]
    bertscore.reset()
    bertscore.update(output.predictions, references, ids=range(len(references)))
    return {name: float(value) for name, value in bertscore.compute().items()}


def encode(examples: list[dict[str, Any]]) -> list[Any]:
    return [tokenizer(row["source"], text_target=row["references"][0]) for row in examples]


arguments = Seq2SeqTrainingArguments(
    "outputs/hf_trainer",
    num_train_epochs=1,
    learning_rate=1e-3,
    predict_with_generate=True,
    generation_max_length=32,
    save_strategy="no",
    report_to="none",
)
bertscore.to(arguments.device)
trainer = Seq2SeqTrainer(
    AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
    arguments,
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    train_dataset=encode(train),
    eval_dataset=encode(validation),
    compute_metrics=compute_metrics,
)
trainer.train()
print(f"F1: {trainer.evaluate()['eval_bertscore_f1']:.6f}")
