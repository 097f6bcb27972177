# Written by `python tools/write_method_folders.py`.
Collections:
- Name: BackMix
  Metadata:
    Source: Wang et al., TPAMI 2025
    Fidelity: reconstructed
  README: configs/backmix/README.md
Models: []
