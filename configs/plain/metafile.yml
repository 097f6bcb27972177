# Written by `python tools/write_method_folders.py`.
Collections:
- Name: Backbone
  Metadata:
    Source: Sun, Wang and Dong, Recursive Counterfactual Deconfounding for Object Recognition
    Fidelity: from the paper
  README: configs/plain/README.md
Models:
- Name: plain_resnet18_waterbirds
  In Collection: Backbone
  Metadata:
    Training Data: waterbirds
  Config: configs/plain/resnet18_waterbirds.py
- Name: plain_resnet50_aircraft
  In Collection: Backbone
  Metadata:
    Training Data: aircraft
  Config: configs/plain/resnet50_aircraft.py
- Name: plain_resnet50_aircraft_authors
  In Collection: Backbone
  Metadata:
    Training Data: aircraft
  Config: configs/plain/resnet50_aircraft_authors.py
- Name: plain_resnet50_aircraft_vs_cars
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cars
  Config: configs/plain/resnet50_aircraft_vs_cars.py
- Name: plain_resnet50_aircraft_vs_cars_authors
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cars
  Config: configs/plain/resnet50_aircraft_vs_cars_authors.py
- Name: plain_resnet50_aircraft_vs_cub
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cub
  Config: configs/plain/resnet50_aircraft_vs_cub.py
- Name: plain_resnet50_aircraft_vs_cub_authors
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cub
  Config: configs/plain/resnet50_aircraft_vs_cub_authors.py
- Name: plain_resnet50_cars
  In Collection: Backbone
  Metadata:
    Training Data: cars
  Config: configs/plain/resnet50_cars.py
- Name: plain_resnet50_cars_authors
  In Collection: Backbone
  Metadata:
    Training Data: cars
  Config: configs/plain/resnet50_cars_authors.py
- Name: plain_resnet50_cub
  In Collection: Backbone
  Metadata:
    Training Data: cub
  Config: configs/plain/resnet50_cub.py
- Name: plain_resnet50_cub_authors
  In Collection: Backbone
  Metadata:
    Training Data: cub
  Config: configs/plain/resnet50_cub_authors.py
- Name: plain_swinb_aircraft
  In Collection: Backbone
  Metadata:
    Training Data: aircraft
  Config: configs/plain/swinb_aircraft.py
- Name: plain_swinb_aircraft_authors
  In Collection: Backbone
  Metadata:
    Training Data: aircraft
  Config: configs/plain/swinb_aircraft_authors.py
- Name: plain_swinb_aircraft_vs_cars
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cars
  Config: configs/plain/swinb_aircraft_vs_cars.py
- Name: plain_swinb_aircraft_vs_cars_authors
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cars
  Config: configs/plain/swinb_aircraft_vs_cars_authors.py
- Name: plain_swinb_aircraft_vs_cub
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cub
  Config: configs/plain/swinb_aircraft_vs_cub.py
- Name: plain_swinb_aircraft_vs_cub_authors
  In Collection: Backbone
  Metadata:
    Training Data: aircraft_vs_cub
  Config: configs/plain/swinb_aircraft_vs_cub_authors.py
- Name: plain_swinb_cars
  In Collection: Backbone
  Metadata:
    Training Data: cars
  Config: configs/plain/swinb_cars.py
- Name: plain_swinb_cars_authors
  In Collection: Backbone
  Metadata:
    Training Data: cars
  Config: configs/plain/swinb_cars_authors.py
- Name: plain_swinb_cub
  In Collection: Backbone
  Metadata:
    Training Data: cub
  Config: configs/plain/swinb_cub.py
- Name: plain_swinb_cub_authors
  In Collection: Backbone
  Metadata:
    Training Data: cub
  Config: configs/plain/swinb_cub_authors.py
