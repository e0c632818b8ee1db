site_name: jaxrl
use_directory_urls: false
hooks: [tools/site_pages.py]
watch: [README.md, CHANGELOG.md]
not_in_nav: /source/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:;()\[\]"/=]+'  # so that "(UTD)" is found by UTD
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/site_docstrings.py]
            filters: ["!^_", "^__call__$", "!^tree_"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true

nav:
  - Home: index.md
  - Start:
      - install.md
      - getting-started.md
      - migrating.md
  - Agents:
      - agents.md
      - agents/ppo.md
      - agents/reppo.md
      - agents/off-policy.md
      - agents/sample-efficiency.md
      - agents/memory.md
      - agents/exploration.md
      - goals.md
      - curricula.md
      - agents/multi-objective.md
      - multi-agent.md
      - agents/constraints.md
      - agents/search.md
      - agents/language-models.md
      - agents/extensions.md
      - agents/networks.md
      - agents/objectives.md
      - agents/custom-extension.md
      - agents/custom.md
  - Environments:
      - environments.md
      - gymnasium.md
      - custom-env.md
      - robots.md
      - info-and-masks.md
  - Offline RL:
      - datasets.md
      - agents/offline.md
      - without-a-simulator.md
      - agents/offline-to-online.md
      - agents/imitation.md
  - Experiments:
      - sweeps.md
      - job-arrays.md
      - command-line.md
      - debugging.md
      - tuning.md
      - tables.md
      - statistics.md
      - plots.md
      - logging.md
      - saving.md
      - export.md
      - gpu.md
      - scaling.md
      - pure-function.md
  - Notebooks:
      - notebooks/1-quick-start.md
      - notebooks/2-sweep-and-tune.md
      - notebooks/3-offline.md
      - notebooks/4-your-own-env-and-agent.md
      - notebooks/5-masks-and-info.md
      - notebooks/6-an-ablation.md
      - notebooks/7-your-own-robot.md
  - Reference:
      - reference/agents.md
      - reference/algorithms.md
      - reference/environments.md
      - offline-data.md
      - reference/runs.md
      - reference/kernels.md
      - reference/other-libraries.md
      - limits.md
      - changelog.md
      - API:
          - api/index.md
          - api/jaxrl.md
          - api/agents.md
          - api/envs.md
          - api/data.md
          - api/analysis.md
          - api/sources.md
          - api/parts.md
  - Measurements:
      - performance.md
      - results.md
      - comparisons.md
      - intervals.md
  - Maintainers:
      - contributing.md
      - architecture.md
      - stored-formats.md
      - maintainers.md
