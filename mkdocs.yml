site_name: tpukit
site_description: Get, use and release Google Cloud TPUs from notebooks and scripts.
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Otherwise each reader's browser fetches fonts from Google.
  features: [content.code.copy, navigation.footer, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            extensions: [docs/docstring_layout.py]
            filters: ["!^_", "!^showing$"] # `showing` is a constructor for tpukit itself.
            group_by_category: false
            heading_level: 3
            inherited_members: true
            show_attribute_values: false
            show_bases: false
            show_docstring_attributes: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - guides/first-tpu.md
      - guides/project.md
      - guides/interactive.md
      - guides/preemption.md
      - guides/long-runs.md
      - guides/sweep.md
      - guides/watch-and-save.md
      - guides/research-grant.md
      - guides/private-networks.md
      - guides/troubleshooting.md
  - Getting TPUs:
      - credentials.md
      - tpus.md
      - capacity.md
      - zones.md
      - teardown.md
      - gcloud.md
  - Using TPUs:
      - projects.md
      - hosts.md
      - data.md
      - preemption.md
      - runs.md
      - sweeps.md
      - private-networks.md
      - shell.md
  - Watching TPUs:
      - monitoring.md
      - history.md
      - dashboard.md
  - Other resources:
      - compute.md
      - reservations.md
      - gke.md
      - manifests.md
  - API and commands:
      - api.md
      - api/functions.md
      - api/specs.md
      - api/handles.md
      - api/results.md
      - commands.md
      - errors.md
  - Evidence:
      - emulator.md
      - fidelity.md
      - performance.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - internals.md
