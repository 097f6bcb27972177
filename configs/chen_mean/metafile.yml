# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Chen et al. (mean)
  Metadata:
    Source: Chen et al., 2021
    Fidelity: reconstructed
  README: configs/chen_mean/README.md
Models:
- Name: chen_mean_resnet50_aircraft
  In Collection: Chen et al. (mean)
  Metadata:
    Training Data: aircraft
  Config: configs/chen_mean/resnet50_aircraft.py
- Name: chen_mean_resnet50_cars
  In Collection: Chen et al. (mean)
  Metadata:
    Training Data: cars
  Config: configs/chen_mean/resnet50_cars.py
- Name: chen_mean_resnet50_cub
  In Collection: Chen et al. (mean)
  Metadata:
    Training Data: cub
  Config: configs/chen_mean/resnet50_cub.py
- Name: chen_mean_swinb_aircraft
  In Collection: Chen et al. (mean)
  Metadata:
    Training Data: aircraft
  Config: configs/chen_mean/swinb_aircraft.py
- Name: chen_mean_swinb_cars
  In Collection: Chen et al. (mean)
  Metadata:
    Training Data: cars
  Config: configs/chen_mean/swinb_cars.py
- Name: chen_mean_swinb_cub
  In Collection: Chen et al. (mean)
  Metadata:
    Training Data: cub
  Config: configs/chen_mean/swinb_cub.py
