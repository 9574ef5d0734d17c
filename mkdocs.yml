site_name: nhl_lightning
site_description: See whether each layer of a network learns features.
# Links name files, so the site also works when it is opened from the disk.
use_directory_urls: false
exclude_docs: tools/

theme:
  name: material
  # The system's fonts, so that the site loads nothing from the network.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/tools/docstrings.py]
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Get started:
      - Installing: installing.md
      - Tutorial: tutorial.md
  - How to:
      - Track a plain loop: how-to/plain-loop.md
      - Watch a transformer: how-to/transformer.md
      - Watch a transformers.Trainer: how-to/hugging-face-trainer.md
      - Work with a checkpoint: how-to/checkpoint.md
      - Train in several processes: how-to/several-processes.md
      - Export for a paper: how-to/export.md
      - Draw runs under their limit: how-to/theory.md
      - Scale a model up: scaling.md
      - Diagnose a network: diagnosing.md
      - Set the rates: rates.md
  - Understand:
      - The idea of a ladder: ladder.md
      - Patches and hooks: hooks.md
      - Architecture: architecture.md
  - Look up:
      - The monitor: monitor.md
      - Verdicts and causes: verdicts.md
      - Curves and pictures: panels.md
      - Layers and rows: layers.md
      - Notices: notices.md
      - Limits: limits.md
      - Performance: performance.md
      - Glossary: glossary.md
  - The papers:
      - The infinite-width solver: solver.md
      - Reproductions: reproductions.md
      - Constructions: constructions.md
      - Equilibrium networks: equilibrium.md
  - API:
      - Overview: reference/index.md
      - Watching a run: reference/watching.md
      - Measuring once: reference/measuring.md
      - Rates and sweeps: reference/scaling.md
      - Functions of tensors: reference/functional.md
      - Metrics: reference/metrics.md
      - Models: reference/models.md
      - Infinite width: reference/infinite-width.md
