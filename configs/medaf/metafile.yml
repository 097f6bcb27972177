# Written by `python tools/write_method_folders.py`.
Collections:
- Name: MEDAF
  Metadata:
    Source: Wang et al., AAAI 2024
    Fidelity: checked against the authors' code
  README: configs/medaf/README.md
Models: []
