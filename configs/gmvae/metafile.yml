# Written by `python tools/write_method_folders.py`.
Collections:
- Name: GMVAE-OSR
  Metadata:
    Source: Cao et al., 2021
    Fidelity: reconstructed
  README: configs/gmvae/README.md
Models:
- Name: gmvae_resnet50_aircraft
  In Collection: GMVAE-OSR
  Metadata:
    Training Data: aircraft
  Config: configs/gmvae/resnet50_aircraft.py
- Name: gmvae_resnet50_cars
  In Collection: GMVAE-OSR
  Metadata:
    Training Data: cars
  Config: configs/gmvae/resnet50_cars.py
- Name: gmvae_resnet50_cub
  In Collection: GMVAE-OSR
  Metadata:
    Training Data: cub
  Config: configs/gmvae/resnet50_cub.py
