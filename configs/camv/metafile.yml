# Written by `python tools/write_method_folders.py`.
Collections:
- Name: CAMV-style
  Metadata:
    Source: Dai et al., 2021
    Fidelity: reconstructed
  README: configs/camv/README.md
Models:
- Name: camv_resnet50_aircraft
  In Collection: CAMV-style
  Metadata:
    Training Data: aircraft
  Config: configs/camv/resnet50_aircraft.py
- Name: camv_resnet50_cars
  In Collection: CAMV-style
  Metadata:
    Training Data: cars
  Config: configs/camv/resnet50_cars.py
- Name: camv_resnet50_cub
  In Collection: CAMV-style
  Metadata:
    Training Data: cub
  Config: configs/camv/resnet50_cub.py
