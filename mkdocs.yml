site_name: coview
site_description: Learn features from paired views, for use where only one view is available
theme:
  name: material
  font: false
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
nav:
  - Quick start: index.md
  - Retrieval and prediction: matching.md
  - Shared factors: factors.md
  - Methods: choosing.md
  - Independent and private components: extensions.md
  - Files: files.md
  - Preprocessing: preprocessing.md
  - Evaluation: analysis.md
  - Data checks: data-checks.md
  - Scaling up: scaling.md
  - Tutorials:
      - CITE-seq: citeseq.md
      - EEG: eeg.md
      - Multi-omics: multiomics.md
  - Results:
      - Real data: real-data.md
      - Noisy MNIST: mnist.md
      - Speech: speech.md
      - Words: words.md
      - Speed: speed.md
  - Troubleshooting: troubleshooting.md
  - Coming from scikit-learn or cca-zoo: migrating.md
  - Reference:
      - Defaults and thresholds: defaults.md
      - Mathematics: mathematics.md
      - Commands: commands.md
      - API: api.md
      - The model file: model-file.md
      - Architecture: architecture.md
validation:
  anchors: warn
