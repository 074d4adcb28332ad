"""Drop-ins for bert-score, Hugging Face evaluate and torchmetrics. See docs/migrating.md."""
