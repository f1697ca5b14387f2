site_name: hcomm
site_description: Collective communication on host memory for Python
use_directory_urls: false # The built site can be opened from disk.

theme:
  name: material
  font: false # The site fetches nothing from the network.
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, proto]
          options:
            allow_inspection: false # Read the sources, so that hcomm need not be compiled.
            preload_modules: [hcomm_proto]
            docstring_style: google
            docstring_options: {warn_missing_types: false}
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tutorial:
      - tutorial/first-all-reduce.md
      - tutorial/separate-daemons.md
      - tutorial/surviving-a-failure.md
  - How-to guides:
      - howto/launchers.md
      - howto/notebooks.md
      - howto/containers.md
      - howto/distant-hosts.md
      - howto/torch.md
      - howto/frameworks.md
      - howto/recovery.md
      - howto/torch-recovery.md
      - howto/monitoring.md
      - howto/security.md
      - howto/plans.md
      - howto/one-sided.md
      - howto/tiling.md
      - howto/from-mpi4py.md
      - howto/from-hccl.md
      - howto/troubleshooting.md
  - Reference:
      - reference/calls.md
      - reference/rules.md
      - reference/api.md
      - reference/aio.md
      - reference/torch.md
      - reference/configuration.md
      - reference/requirements.md
      - reference/commands.md
      - reference/rank-tables.md
      - reference/snapshots.md
  - Explanations:
      - explanation/architecture.md
      - explanation/one-all-reduce.md
      - explanation/failures.md
      - explanation/algorithms.md
      - explanation/performance.md
      - explanation/testing.md
      - explanation/glossary.md
