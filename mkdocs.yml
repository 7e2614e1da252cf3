# `make docs` builds the manual into build/site. The site loads nothing from the network.
site_name: warpgather
site_description: Fast deformable attention and related operators for PyTorch, on CUDA and CPU
site_dir: build/site
use_directory_urls: false  # So that the pages also open as files.
watch: [python, include]

nav:
  - Home: index.md
  - Guide:
      - guide/install.md
      - guide/accelerate.md
      - guide/projects.md
      - guide/repositories.md
      - guide/performance.md
      - guide/distributed.md
      - guide/deployment.md
      - guide/native.md
  - Reference:
      - Operators:
          - reference/common.md
          - reference/ms_deform_attn.md
          - reference/layer.md
          - reference/geometric_kernel_attn.md
          - reference/dcn.md
          - reference/deformable_aggregation.md
          - reference/lsh_attention.md
          - reference/max_pool2d.md
      - Interfaces:
          - reference/python.md
          - reference/cli.md
          - reference/c.md
          - reference/cpp.md
          - reference/onnx.md
      - Benchmarks:
          - reference/benchmarks.md
          - reference/results/models.md
          - reference/results/gpu.md
          - reference/results/cpu.md
          - reference/results/variations.md
  - Internals:
      - internals/architecture.md
      - internals/kernel_selection.md
      - internals/sampling.md
      - internals/lsh.md
      - internals/max_pool2d.md
      - internals/testing.md
      - internals/extending.md

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
  palette:
    primary: blue grey
    accent: blue
extra_css: [style.css]

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # Reads the source, and so needs neither PyTorch nor a build.
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$"]
