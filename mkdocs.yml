site_name: tinygrad_ko
site_description: An autograd engine for custom networks, gradient checks and graph diagrams
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  /site/
  __pycache__/
hooks: [docs/site/pages.py]
extra_css: [site.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would need a network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search:
      lang: [en, ko]
      separator: '[\s\-,.:;()\[\]"`/]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/reference.py]
            docstring_section_style: list
            docstring_options: { warnings: false }
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

nav:
  - Start:
      - Overview: README.md
      - tutorial.md
      - Gallery: gallery.md
      - pytorch.md
  - 한국어:
      - 소개: README.ko.md
      - tutorial.ko.md
  - The engine: [autodiff.md, ops.md, science.md, control.md, jit.md]
  - Checks and diagrams: [checking.md, grading.md, diagrams.md]
  - Networks: [nn.md, initialization.md, distributions.md, export.md]
  - Training: [training.md, data.md, tables.md, mpi.md, cli.md]
  - API reference: [api.md] # docs/site/pages.py adds a page for each part
  - The project: [performance.md, architecture.md, CONTRIBUTING.md, CHANGELOG.md]
