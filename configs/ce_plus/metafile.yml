# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Cross-Entropy+
  Metadata:
    Source: Vaze et al., 2022
    Fidelity: checked against the authors' code
  README: configs/ce_plus/README.md
Models:
- Name: ce_plus_resnet50_aircraft
  In Collection: Cross-Entropy+
  Metadata:
    Training Data: aircraft
  Config: configs/ce_plus/resnet50_aircraft.py
- Name: ce_plus_resnet50_cars
  In Collection: Cross-Entropy+
  Metadata:
    Training Data: cars
  Config: configs/ce_plus/resnet50_cars.py
- Name: ce_plus_resnet50_cub
  In Collection: Cross-Entropy+
  Metadata:
    Training Data: cub
  Config: configs/ce_plus/resnet50_cub.py
- Name: ce_plus_swinb_aircraft
  In Collection: Cross-Entropy+
  Metadata:
    Training Data: aircraft
  Config: configs/ce_plus/swinb_aircraft.py
- Name: ce_plus_swinb_cars
  In Collection: Cross-Entropy+
  Metadata:
    Training Data: cars
  Config: configs/ce_plus/swinb_cars.py
- Name: ce_plus_swinb_cub
  In Collection: Cross-Entropy+
  Metadata:
    Training Data: cub
  Config: configs/ce_plus/swinb_cub.py
