site_name: asyncdag
site_description: Graphs of coroutine methods on Ray's asyncio actors
site_dir: build/docs
strict: true

validation:
  nav:
    omitted_files: warn
    not_found: warn
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

markdown_extensions:
  - admonition
  - tables
  - toc:
      permalink: true
      # Make the same anchors as GitHub does, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - howto/serve-a-model.md
      - howto/run-a-service.md
      - howto/run-a-batch-job.md
      - howto/survive-a-restart.md
      - howto/keep-state-by-key.md
      - howto/train-on-a-mesh.md
      - howto/test.md
      - howto/come-from-ray.md
      - howto/use-a-cluster.md
      - howto/find-a-hang.md
      - howto/inspect.md
      - howto/examples.md
  - Topics:
      - topics/actors.md
      - topics/graphs.md
      - topics/awaiting.md
      - topics/streams.md
      - topics/pools.md
      - topics/meshes.md
      - topics/state.md
      - topics/faults.md
      - topics/durable.md
      - topics/keyed.md
      - topics/context.md
      - topics/arrays.md
      - topics/scripts.md
      - topics/typing.md
      - topics/limits.md
  - Reference:
      - reference/api.md
      - reference/command.md
      - reference/settings.md
  - Behind the scenes:
      - performance.md
      - architecture.md
      - reference/store-format.md
      - testing-for-faults.md
