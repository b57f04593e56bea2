# COCO 2017 (COCO Consortium, CC BY 4.0), with the labels as packed by Ultralytics. 20 GB.
path: ../datasets/coco
train: train2017.txt
val: val2017.txt
test: test-dev2017.txt # needs test2017.zip, which is not fetched
download:
  - https://github.com/ultralytics/assets/releases/download/v0.0.0/coco2017labels.zip
  - {url: "http://images.cocodataset.org/zips/train2017.zip", into: images}
  - {url: "http://images.cocodataset.org/zips/val2017.zip", into: images}
names: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
  parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
  handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
  surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
  broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
  mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors,
  teddy bear, hair drier, toothbrush
]
