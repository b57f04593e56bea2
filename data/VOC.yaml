# Pascal VOC 2007 and 2012 (Everingham et al.), read from the original XML. 2.8 GB.
path: ../datasets/VOC
train:
  - {images: images/VOCdevkit/VOC2007/JPEGImages, labels: images/VOCdevkit/VOC2007/Annotations,
     ids: images/VOCdevkit/VOC2007/ImageSets/Main/trainval.txt}
  - {images: images/VOCdevkit/VOC2012/JPEGImages, labels: images/VOCdevkit/VOC2012/Annotations,
     ids: images/VOCdevkit/VOC2012/ImageSets/Main/trainval.txt}
val: &test2007
  - {images: images/VOCdevkit/VOC2007/JPEGImages, labels: images/VOCdevkit/VOC2007/Annotations,
     ids: images/VOCdevkit/VOC2007/ImageSets/Main/test.txt}
test: *test2007
download:
  - {url: "https://github.com/ultralytics/assets/releases/download/v0.0.0/VOCtrainval_06-Nov-2007.zip", into: images}
  - {url: "https://github.com/ultralytics/assets/releases/download/v0.0.0/VOCtest_06-Nov-2007.zip", into: images}
  - {url: "https://github.com/ultralytics/assets/releases/download/v0.0.0/VOCtrainval_11-May-2012.zip", into: images}
names: [
  aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike, person,
  pottedplant, sheep, sofa, train, tvmonitor
]
