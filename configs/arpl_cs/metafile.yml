# Written by `python tools/write_method_folders.py`.
Collections:
- Name: ARPL+CS
  Metadata:
    Source: Chen et al., 2021
    Fidelity: checked against the authors' code
  README: configs/arpl_cs/README.md
Models: []
