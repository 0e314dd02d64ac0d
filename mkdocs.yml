site_name: simstate
site_description: The state layer of a GPU-parallel robot simulator.
use_directory_urls: false  # so that site/index.html opens without a server

# The hook gives every page its path in the repository, which is the path that the nav names.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, simstate, envs]

nav:
  - Home: README.md
  - Manual:
      - docs/setters.md
      - docs/other-simulators.md
      - docs/tasks.md
      - docs/training.md
      - docs/evaluation.md
      - docs/deploying.md
      - docs/libraries.md
      - docs/agents.md
      - docs/robots.md
      - docs/arms.md
      - docs/shapes.md
      - docs/legged.md
      - docs/terrain.md
      - docs/sensing.md
      - docs/physics.md
      - docs/reproducibility.md
      - docs/debugging.md
      - docs/verify.md
      - docs/snapshots.md
      - docs/planning.md
      - docs/viewer.md
      - docs/pictures.md
      - docs/cameras.md
      - docs/datasets.md
      - docs/plain-mujoco.md
      - docs/performance.md
  - API reference:
      - Overview: docs/reference/README.md
      - docs/reference/scenes.md
      - docs/reference/handles.md
      - docs/reference/arms.md
      - docs/reference/terrain.md
      - docs/reference/other-simulators.md
      - docs/reference/tasks.md
      - docs/reference/reproducibility.md
      - docs/reference/learning.md
  - Project:
      - docs/architecture.md
      - CHANGELOG.md

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # which would come from another host
  navigation_depth: 3
extra_css: [docs/style.css]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true  # the theme has no colours for Pygments
  - pymdownx.superfences

plugins:
  - search
  - autorefs:
      link_titles: false
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            docstring_style: google
            docstring_section_style: list
            filters:
              - "!^_"
              - "^__(getitem|len|mul)__$"
              - "!^(batch|blueprint|data|move_to|relief|runner|simulation|surface)$"  # for the rest of simstate
            inherited_members: true  # of our own bases, since no other package is loaded
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
