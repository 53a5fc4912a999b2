site_name: layerknn
site_dir: build/site
strict: true
# So that the pages also open from disk.
use_directory_urls: false

theme:
  name: readthedocs
  # It would be loaded from another host. The code is coloured during the build instead.
  highlightjs: false
  navigation_depth: 3
extra_css: [generator/style.css]

hooks: [docs/generator/hooks.py]
watch: [CHANGELOG.md]
exclude_docs: |
  *.py
  __pycache__/

markdown_extensions:
  - attr_list
  - def_list
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - index.md
  - Review:
      - review-routing.md
      - review-app.md
      - labelling.md
      - asking.md
  - Budgets:
      - guarantees.md
      - account.md
      - status.md
  - Models and data:
      - models.md
      - data-files.md
      - tasks.md
      - cleaning.md
  - Production:
      - serving.md
      - journal.md
      - scaling.md
  - Reference:
      - reference/python.md
      - reference/command-line.md
      - changelog.md
  - Inside:
      - method.md
      - format.md
      - architecture.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/loop.md
      - benchmarks/quality.md
      - benchmarks/guarantees.md
      - benchmarks/shift.md
      - benchmarks/labels.md
      - benchmarks/tasks.md
      - benchmarks/speed.md
      - benchmarks/paper.md
