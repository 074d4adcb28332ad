# `make docs` copies the pages to build/pages, in the repository's layout, so that links hold in both.
site_name: torchbertscore
docs_dir: build/pages
site_dir: build/site
exclude_docs: docs/*.py
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - Home: README.md
  - docs/tutorial.md
  - Training:
      - docs/lightning.md
      - docs/chat.md
      - docs/rewards.md
      - docs/distributed.md
      - docs/hydra.md
      - docs/wandb.md
      - docs/gpus.md
  - Results:
      - docs/reading-a-score.md
      - docs/runs.md
      - docs/sweeps.md
      - docs/analysis.md
      - docs/command-line.md
  - Reference:
      - docs/encoders.md
      - docs/performance.md
      - docs/migrating.md
      - docs/definition.md
      - API reference: docs/api.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
  - CHANGELOG.md
