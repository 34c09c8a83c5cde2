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
  - Guides:
      - services.md
      - categories.md
      - schedules.md
      - trees.md
      - shared-workers.md
      - checkpoints.md
      - partners.md
      - commands.md
      - testing.md
  - Integrations:
      - django.md
      - fastapi.md
      - php.md
      - php-moving.md
      - files.md
      - rabbitmq.md
  - Operations:
      - production.md
      - shared-database.md
      - deploy.md
      - upgrading.md
      - runbook.md
      - dashboard.md
  - Reference:
      - cli.md
      - configuration.md
      - python-api.md
      - table.md
      - guarantees.md
      - performance.md
      - changelog.md
  - Contributors:
      - architecture.md
      - contributing.md
