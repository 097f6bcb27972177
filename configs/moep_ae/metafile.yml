# Written by `python tools/write_method_folders.py`.
Collections:
- Name: MoEP-AE-OSR
  Metadata:
    Source: Sun, Wang and Dong, 2022
    Fidelity: checked against the authors' code
  README: configs/moep_ae/README.md
Models:
- Name: moep_ae_swinb_aircraft
  In Collection: MoEP-AE-OSR
  Metadata:
    Training Data: aircraft
  Config: configs/moep_ae/swinb_aircraft.py
- Name: moep_ae_swinb_cars
  In Collection: MoEP-AE-OSR
  Metadata:
    Training Data: cars
  Config: configs/moep_ae/swinb_cars.py
- Name: moep_ae_swinb_cub
  In Collection: MoEP-AE-OSR
  Metadata:
    Training Data: cub
  Config: configs/moep_ae/swinb_cub.py
