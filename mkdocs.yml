site_name: czsl-bench
site_description: A benchmark harness for compositional zero-shot learning
use_directory_urls: false  # so that the built site also opens from a disk

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.tabs, navigation.footer]

extra_css: [site.css]
hooks: [manual/site.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  links: {anchors: warn, unrecognized_links: warn}
  nav: {omitted_files: warn}

not_in_nav: |
  /source/
  /reference/methods/
  /reference/datasets/

nav:
  - Home: README.md
  - Get started: get-started.md
  - Guides:
      - guides/write-a-method.md
      - guides/debug.md
      - guides/published-datasets.md
      - guides/own-photos.md
      - guides/clip.md
      - guides/ablations.md
      - guides/paper.md
      - guides/trained-model.md
      - guides/own-model.md
      - guides/share.md
      - guides/cluster.md
      - guides/laptops.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/settings.md
      - reference/python-api.md
      - reference/methods/README.md
      - reference/datasets/README.md
      - Writing methods:
          - reference/contract.md
          - reference/plugins.md
          - reference/hooks.md
          - reference/towers.md
          - reference/checks.md
      - Running experiments:
          - reference/input-files.md
          - reference/protocol.md
          - reference/training.md
          - reference/sweeps.md
          - reference/gpu.md
          - reference/platforms.md
      - Results:
          - reference/metrics.md
          - reference/names.md
          - reference/tables.md
          - reference/paper.md
          - reference/scores.md
          - reference/packs.md
          - reference/records.md
      - Measurements:
          - reference/speed.md
          - reference/full-size.md
  - Leaderboards:
      - leaderboards/README.md
      - fashion: leaderboards/fashion.md
      - fashion-search: leaderboards/fashion-search.md
      - fashion-claims: leaderboards/fashion-claims.md
      - fashion-siglip: leaderboards/fashion-siglip.md
      - fashion-troika: leaderboards/fashion-troika.md
      - shapes: leaderboards/shapes.md
      - leaderboards/submissions/README.md
  - Not tested: not-tested.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
