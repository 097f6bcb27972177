# Written by `python tools/write_method_folders.py`.
Collections:
- Name: MixOE
  Metadata:
    Source: Zhang et al., 2023
    Fidelity: checked against OpenOOD
  README: configs/mixoe/README.md
Models: []
