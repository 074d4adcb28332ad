"""From text to token ids, and how often tokens occur."""
