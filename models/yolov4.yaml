# YOLOv4, layer for layer as in Darknet's yolov4.cfg: CSPDarknet53, SPP and PANet.
nc: 80
depth_multiple: 1.0
width_multiple: 1.0
backbone_activation: nn.Mish()
activation: nn.LeakyReLU(0.1)
anchors:
  - [12, 16, 19, 36, 40, 28]
  - [36, 75, 76, 55, 72, 146]
  - [142, 110, 192, 243, 459, 401]
scale_xy: [1.2, 1.1, 1.05]
ignore_iou: 0.5 # the KR-AL-YOLO paper's value; the cfg has 0.7

backbone:
  - [-1, 1, Conv, [32, 3]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [-1, 1, CSPStage, [64, 1.0]]
  - [-1, 1, Conv, [128, 3, 2]]
  - [-1, 2, CSPStage, [128]]
  - [-1, 1, Conv, [256, 3, 2]]
  - [-1, 8, CSPStage, [256]] # 6: stride 8
  - [-1, 1, Conv, [512, 3, 2]]
  - [-1, 8, CSPStage, [512]] # 8: stride 16
  - [-1, 1, Conv, [1024, 3, 2]]
  - [-1, 4, CSPStage, [1024]] # 10: stride 32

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
  - [-1, 1, Conv, [256, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [8, 1, Conv, [256, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 1, Conv, [256, 1]]
  - [-1, 1, Conv, [512, 3]]
  - [-1, 1, Conv, [256, 1]]
  - [-1, 1, Conv, [512, 3]]
  - [-1, 1, Conv, [256, 1]] # 29: top-down, stride 16
  - [-1, 1, Conv, [128, 1]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [6, 1, Conv, [128, 1]]
  - [[-1, -2], 1, Concat, [1]]
  - [-1, 1, Conv, [128, 1]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [128, 1]]
  - [-1, 1, Conv, [256, 3]]
  - [-1, 1, Conv, [128, 1]] # 38: top-down, stride 8
  - [-1, 1, Conv, [256, 3]] # 39: out
  - [-2, 1, Conv, [256, 3, 2]]
  - [[-1, 29], 1, Concat, [1]]
  - [-1, 1, Conv, [256, 1]]
  - [-1, 1, Conv, [512, 3]]
  - [-1, 1, Conv, [256, 1]]
  - [-1, 1, Conv, [512, 3]]
  - [-1, 1, Conv, [256, 1]]
  - [-1, 1, Conv, [512, 3]] # 47: out
  - [-2, 1, Conv, [512, 3, 2]]
  - [[-1, 20], 1, Concat, [1]]
  - [-1, 1, Conv, [512, 1]]
  - [-1, 1, Conv, [1024, 3]]
  - [-1, 1, Conv, [512, 1]]
  - [-1, 1, Conv, [1024, 3]]
  - [-1, 1, Conv, [512, 1]]
  - [-1, 1, Conv, [1024, 3]] # 55: out
  - [[39, 47, 55], 1, DarknetDetect, [nc, anchors]]
