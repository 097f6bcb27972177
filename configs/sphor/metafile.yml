# Written by `python tools/write_method_folders.py`.
Collections:
- Name: SpHOR
  Metadata:
    Source: Bahavan et al., 2025
    Fidelity: checked against the authors' code
  README: configs/sphor/README.md
Models: []
