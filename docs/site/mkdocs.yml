# From the repository's root: mkdocs serve -f docs/site/mkdocs.yml
site_name: effectagent
site_description: An effect-style runtime for LLM agents.
docs_dir: ..
site_dir: ../../.site
use_directory_urls: false
exclude_docs: |
  /site/
  __pycache__/
not_in_nav: /source/
hooks: [links.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4
      # The same anchors as on GitHub, so that one link works in both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [constructors.py]
            filters: ["!^_", "!^test_"]
            group_by_category: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - index.md
  - Start: [tutorial.md, concepts.md, how-it-works.md, migrating.md]
  - Build an agent:
      - providers.md
      - tools.md
      - file-tools.md
      - mcp.md
      - permissions.md
      - answers.md
      - subagents.md
      - compaction.md
      - memory.md
      - code-mode.md
  - Put it in an application:
      - sessions.md
      - people.md
      - workflows.md
      - state.md
      - events.md
      - serving.md
      - deployment.md
      - observing.md
  - Test it and change it: [testing.md, interpreters.md, recipes.md, effects.md]
  - Use the coding agent:
      - cli.md
      - terminal.md
      - project.md
      - agent-files.md
      - hooks.md
      - sandbox.md
      - undo.md
  - Look up: [limits.md, performance.md, changelog.md, architecture.md]
  - API reference:
      - reference/index.md
      - reference/agent.md
      - reference/tools.md
      - reference/data.md
      - reference/events.md
      - reference/errors.md
      - reference/layers.md
      - reference/presets.md
      - reference/testing.md
      - reference/services.md
      - reference/kernel.md
      - reference/log.md
      - reference/rules.md
