# The hooks run the tools of the active environment, at the versions of dev-constraints.txt.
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
      - id: layers
        name: import layers
        entry: lint-imports
        language: system
        types: [python]
        pass_filenames: false
