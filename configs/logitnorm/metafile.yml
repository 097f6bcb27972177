# Written by `python tools/write_method_folders.py`.
Collections:
- Name: LogitNorm
  Metadata:
    Source: Wei et al., 2022
    Fidelity: checked against the authors' code
  README: configs/logitnorm/README.md
Models: []
