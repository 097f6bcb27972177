# Written by `python tools/write_method_folders.py`.
Collections:
- Name: CSSR
  Metadata:
    Source: Huang et al., 2022
    Fidelity: checked against the authors' code
  README: configs/cssr/README.md
Models: []
