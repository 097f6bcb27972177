# Written by `python tools/write_method_folders.py`.
Collections:
- Name: RCD
  Metadata:
    Source: Sun, Wang and Dong, Recursive Counterfactual Deconfounding for Object Recognition
    Fidelity: reconstructed
  README: configs/rcd/README.md
Models:
- Name: rcd_digits
  In Collection: RCD
  Metadata:
    Training Data: digits
  Config: configs/rcd/digits.py
- Name: rcd_resnet50_aircraft
  In Collection: RCD
  Metadata:
    Training Data: aircraft
  Config: configs/rcd/resnet50_aircraft.py
- Name: rcd_resnet50_cars
  In Collection: RCD
  Metadata:
    Training Data: cars
  Config: configs/rcd/resnet50_cars.py
- Name: rcd_resnet50_cub
  In Collection: RCD
  Metadata:
    Training Data: cub
  Config: configs/rcd/resnet50_cub.py
- Name: rcd_swinb_aircraft
  In Collection: RCD
  Metadata:
    Training Data: aircraft
  Config: configs/rcd/swinb_aircraft.py
- Name: rcd_swinb_aircraft_authors
  In Collection: RCD
  Metadata:
    Training Data: aircraft
  Config: configs/rcd/swinb_aircraft_authors.py
- Name: rcd_swinb_aircraft_snapshots
  In Collection: RCD
  Metadata:
    Training Data: aircraft
  Config: configs/rcd/swinb_aircraft_snapshots.py
- Name: rcd_swinb_aircraft_vs_cars
  In Collection: RCD
  Metadata:
    Training Data: aircraft_vs_cars
  Config: configs/rcd/swinb_aircraft_vs_cars.py
- Name: rcd_swinb_aircraft_vs_cub
  In Collection: RCD
  Metadata:
    Training Data: aircraft_vs_cub
  Config: configs/rcd/swinb_aircraft_vs_cub.py
- Name: rcd_swinb_cars
  In Collection: RCD
  Metadata:
    Training Data: cars
  Config: configs/rcd/swinb_cars.py
- Name: rcd_swinb_cub
  In Collection: RCD
  Metadata:
    Training Data: cub
  Config: configs/rcd/swinb_cub.py
