# These hooks use the tools of the active environment, so they agree with .ci/run. See CONTRIBUTING.md.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: lint-imports
        name: import layers
        entry: lint-imports --no-cache
        language: system
        types: [python]
        pass_filenames: false
      - id: manual
        name: generated parts of the manual
        entry: python -m manual
        language: system
        pass_filenames: false
