"""What is known about encoders by name: default models, tuned layers and baselines."""
