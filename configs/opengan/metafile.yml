# Written by `python tools/write_method_folders.py`.
Collections:
- Name: OpenGAN
  Metadata:
    Source: Kong and Ramanan, 2021
    Fidelity: checked against the authors' code
  README: configs/opengan/README.md
Models:
- Name: opengan_resnet50_aircraft
  In Collection: OpenGAN
  Metadata:
    Training Data: aircraft
  Config: configs/opengan/resnet50_aircraft.py
- Name: opengan_resnet50_cars
  In Collection: OpenGAN
  Metadata:
    Training Data: cars
  Config: configs/opengan/resnet50_cars.py
- Name: opengan_resnet50_cub
  In Collection: OpenGAN
  Metadata:
    Training Data: cub
  Config: configs/opengan/resnet50_cub.py
