# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Outlier Exposure
  Metadata:
    Source: Hendrycks et al., 2019
    Fidelity: checked against OpenOOD
  README: configs/oe/README.md
Models: []
