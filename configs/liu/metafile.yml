# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Liu et al.
  Metadata:
    Source: Liu et al., 2022
    Fidelity: reconstructed
  README: configs/liu/README.md
Models:
- Name: liu_resnet50_aircraft
  In Collection: Liu et al.
  Metadata:
    Training Data: aircraft
  Config: configs/liu/resnet50_aircraft.py
- Name: liu_resnet50_cars
  In Collection: Liu et al.
  Metadata:
    Training Data: cars
  Config: configs/liu/resnet50_cars.py
- Name: liu_resnet50_cub
  In Collection: Liu et al.
  Metadata:
    Training Data: cub
  Config: configs/liu/resnet50_cub.py
- Name: liu_swinb_aircraft
  In Collection: Liu et al.
  Metadata:
    Training Data: aircraft
  Config: configs/liu/swinb_aircraft.py
- Name: liu_swinb_cars
  In Collection: Liu et al.
  Metadata:
    Training Data: cars
  Config: configs/liu/swinb_cars.py
- Name: liu_swinb_cub
  In Collection: Liu et al.
  Metadata:
    Training Data: cub
  Config: configs/liu/swinb_cub.py
