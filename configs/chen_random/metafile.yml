# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Chen et al. (random)
  Metadata:
    Source: Chen et al., 2021
    Fidelity: reconstructed
  README: configs/chen_random/README.md
Models:
- Name: chen_random_resnet50_aircraft
  In Collection: Chen et al. (random)
  Metadata:
    Training Data: aircraft
  Config: configs/chen_random/resnet50_aircraft.py
- Name: chen_random_resnet50_cars
  In Collection: Chen et al. (random)
  Metadata:
    Training Data: cars
  Config: configs/chen_random/resnet50_cars.py
- Name: chen_random_resnet50_cub
  In Collection: Chen et al. (random)
  Metadata:
    Training Data: cub
  Config: configs/chen_random/resnet50_cub.py
- Name: chen_random_swinb_aircraft
  In Collection: Chen et al. (random)
  Metadata:
    Training Data: aircraft
  Config: configs/chen_random/swinb_aircraft.py
- Name: chen_random_swinb_cars
  In Collection: Chen et al. (random)
  Metadata:
    Training Data: cars
  Config: configs/chen_random/swinb_cars.py
- Name: chen_random_swinb_cub
  In Collection: Chen et al. (random)
  Metadata:
    Training Data: cub
  Config: configs/chen_random/swinb_cub.py
