site_name: bimpala
strict: true
exclude_docs: "*.ipynb"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false # it would come from another site
  navigation_depth: 2
extra_css: [site.css]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true, toc_depth: 2}
hooks: [scripts/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_", "!^on_"]
nav:
  - Home: index.md
  - concepts.md
  - Tutorials:
      - installing.md
      - reward_bug.md
      - misgeneralisation.md
      - circles.md
  - Guides:
      - training.md
      - diagnosing.md
      - comparing.md
      - agents.md
      - gymnasium.md
      - mazes.md
      - attribution.md
      - replay.md
      - recording.md
      - eigenfilters.md
      - circuits.md
      - probes.md
      - report.md
      - results.md
      - extending.md
      - forking.md
  - Explanation:
      - methods/diagnosis.md
      - methods/attribution.md
      - methods/eigenfilters.md
      - methods/circuits.md
      - methods/probes.md
      - methods/comparing.md
      - methods/tasks.md
      - claims.md
      - benchmarks.md
      - architecture.md
  - Reference:
      - commands.md
      - formats.md
      - api/bimpala.md
      - api/analyses.md
      - api/diagnosis.md
      - api/dual.md
      - api/eigen.md
      - api/probes.md
      - api/envs.md
      - api/maze.md
      - api/nn.md
      - api/ppo.md
      - api/callbacks.md
      - api/compare.md
      - api/report.md
      - api/viz.md
