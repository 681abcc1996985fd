site_name: recframe
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [docs/site_hooks.py]
exclude_docs: site_hooks.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Data: [data.md, sources.md, feedback.md, items.md, users.md, protocol.md]
  - Models: [models.md, item2vec.md, sequence-models.md, baselines.md]
  - Production: [using.md, updating.md, serving.md, events.md, ab-tests.md]
  - Experiments: [configuration.md, gpus.md, scale.md, sweeps.md, paper.md]
  - Extending: [plugins.md, architecture.md, CONTRIBUTING.md]
  - Reference: [reference.md, benchmarks.md, CHANGELOG.md]
