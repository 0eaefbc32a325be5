site_name: sb3-ndqn
site_description: A fast DQN for Stable-Baselines3 and RL Zoo
use_directory_urls: false  # so that the built pages open from disk
theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [site.css]
hooks: [scripts/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Overview: index.md
  - Read first:
      - tutorial.md
      - envs.md
      - troubleshooting.md
  - Train and use:
      - from_dqn.md
      - auto.md
      - zoo.md
      - atari.md
      - controls.md
      - resuming.md
      - using.md
      - sweeps.md
  - Go further:
      - own_loop.md
      - tables.md
      - logged_data.md
      - actions.md
      - items.md
      - self_play.md
      - teams.md
      - actors.md
      - recurrent.md
      - rainbow.md
      - exploration.md
      - extending.md
  - Look up:
      - options.md
      - defaults.md
      - api.md
      - backends.md
      - performance.md
      - architecture.md
      - formats.md
