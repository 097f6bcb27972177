# Written by `python tools/write_method_folders.py`.
Collections:
- Name: ARPL
  Metadata:
    Source: Chen et al., 2021
    Fidelity: checked against the authors' code
  README: configs/arpl/README.md
Models:
- Name: arpl_resnet50_aircraft
  In Collection: ARPL
  Metadata:
    Training Data: aircraft
  Config: configs/arpl/resnet50_aircraft.py
- Name: arpl_resnet50_cars
  In Collection: ARPL
  Metadata:
    Training Data: cars
  Config: configs/arpl/resnet50_cars.py
- Name: arpl_resnet50_cub
  In Collection: ARPL
  Metadata:
    Training Data: cub
  Config: configs/arpl/resnet50_cub.py
- Name: arpl_swinb_aircraft
  In Collection: ARPL
  Metadata:
    Training Data: aircraft
  Config: configs/arpl/swinb_aircraft.py
- Name: arpl_swinb_cars
  In Collection: ARPL
  Metadata:
    Training Data: cars
  Config: configs/arpl/swinb_cars.py
- Name: arpl_swinb_cub
  In Collection: ARPL
  Metadata:
    Training Data: cub
  Config: configs/arpl/swinb_cub.py
