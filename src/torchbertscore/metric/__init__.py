"""The torchmetrics layer."""
