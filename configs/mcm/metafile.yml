# Written by `python tools/write_method_folders.py`.
Collections:
- Name: MCM
  Metadata:
    Source: Ming et al., NeurIPS 2022
    Fidelity: checked against the authors' code
  README: configs/mcm/README.md
Models: []
