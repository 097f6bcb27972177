# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Kernel head
  Metadata:
    Source: Ours; the regression is that of Rasmussen and Williams, 2006
    Fidelity: checked against scikit-learn
  README: configs/kernel/README.md
Models: []
