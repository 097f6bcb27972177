# Written by `python tools/write_method_folders.py`.
Collections:
- Name: GCPL
  Metadata:
    Source: Yang et al., 2018
    Fidelity: checked against the authors' code
  README: configs/gcpl/README.md
Models:
- Name: gcpl_resnet50_aircraft
  In Collection: GCPL
  Metadata:
    Training Data: aircraft
  Config: configs/gcpl/resnet50_aircraft.py
- Name: gcpl_resnet50_cars
  In Collection: GCPL
  Metadata:
    Training Data: cars
  Config: configs/gcpl/resnet50_cars.py
- Name: gcpl_resnet50_cub
  In Collection: GCPL
  Metadata:
    Training Data: cub
  Config: configs/gcpl/resnet50_cub.py
