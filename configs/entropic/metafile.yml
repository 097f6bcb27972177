# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Entropic open-set
  Metadata:
    Source: Dhamija et al., 2018
    Fidelity: checked against the authors' code
  README: configs/entropic/README.md
Models: []
