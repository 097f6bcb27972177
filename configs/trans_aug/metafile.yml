# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Trans-AUG
  Metadata:
    Source: Azizmalayeri and Rohban, 2022
    Fidelity: reconstructed
  README: configs/trans_aug/README.md
Models:
- Name: trans_aug_swinb_aircraft
  In Collection: Trans-AUG
  Metadata:
    Training Data: aircraft
  Config: configs/trans_aug/swinb_aircraft.py
- Name: trans_aug_swinb_cars
  In Collection: Trans-AUG
  Metadata:
    Training Data: cars
  Config: configs/trans_aug/swinb_cars.py
- Name: trans_aug_swinb_cub
  In Collection: Trans-AUG
  Metadata:
    Training Data: cub
  Config: configs/trans_aug/swinb_cub.py
