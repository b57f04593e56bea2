# Table 1, +KR +BiFPN. Two BiFPN layers replace the PANet; SPP stays.
extends: yolov4.yaml
head:
  - [-1, 1, Conv, [512, 1]]
  - [-1, 1, Conv, [1024, 3]]
  - [-1, 1, Conv, [512, 1]]
  - [13, 1, nn.MaxPool2d, [5, 1, 2]]
  - [13, 1, nn.MaxPool2d, [9, 1, 4]]
  - [13, 1, nn.MaxPool2d, [13, 1, 6]]
  - [[-1, -2, -3, 13], 1, Concat, [1]]
  - [-1, 1, Conv, [512, 1]]
  - [-1, 1, Conv, [1024, 3]]
  - [-1, 1, Conv, [512, 1]] # 20: the end of SPP
  - [[6, 8, 20], 2, BiFPN, [256, 1]]
  - [-1, 1, KRDetect, [nc, anchors]]
