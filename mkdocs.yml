site_name: queued
site_description: A task queue that keeps tasks in SQL and runs each category one at a time, in order.
strict: true
use_directory_urls: false  # so that the site also opens from a folder
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: mkdocs
  highlightjs: false  # it would be loaded from another host
  color_mode: auto

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - glossary.md
  - Write tasks:
      - services.md
      - categories.md
      - schedules.md
      - trees.md
      - shared-workers.md
      - checkpoints.md
      - testing.md
  - Connect:
      - django.md
      - fastapi.md
      - php.md
      - files.md
      - rabbitmq.md
      - tracing.md
      - shared-database.md
      - mysql.md
  - Operate:
      - deploy.md
      - upgrading.md
      - runbook.md
      - repair.md
      - dashboard.md
  - Look up:
      - cli.md
      - configuration.md
      - table.md
      - python-api.md
      - changelog.md
  - Understand:
      - guarantees.md
      - performance.md
      - architecture.md
