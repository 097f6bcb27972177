# Written by `python tools/write_method_folders.py`.
Collections:
- Name: OpenHybrid
  Metadata:
    Source: Zhang et al., 2020
    Fidelity: reconstructed
  README: configs/openhybrid/README.md
Models:
- Name: openhybrid_resnet50_aircraft
  In Collection: OpenHybrid
  Metadata:
    Training Data: aircraft
  Config: configs/openhybrid/resnet50_aircraft.py
- Name: openhybrid_resnet50_cars
  In Collection: OpenHybrid
  Metadata:
    Training Data: cars
  Config: configs/openhybrid/resnet50_cars.py
- Name: openhybrid_resnet50_cub
  In Collection: OpenHybrid
  Metadata:
    Training Data: cub
  Config: configs/openhybrid/resnet50_cub.py
- Name: openhybrid_swinb_aircraft
  In Collection: OpenHybrid
  Metadata:
    Training Data: aircraft
  Config: configs/openhybrid/swinb_aircraft.py
- Name: openhybrid_swinb_cars
  In Collection: OpenHybrid
  Metadata:
    Training Data: cars
  Config: configs/openhybrid/swinb_cars.py
- Name: openhybrid_swinb_cub
  In Collection: OpenHybrid
  Metadata:
    Training Data: cub
  Config: configs/openhybrid/swinb_cub.py
