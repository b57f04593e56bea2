# A two-level asymmetric model that trains in seconds.
nc: 3
depth_multiple: 1
width_multiple: 1
families: [square, wide, tall]
anchors:
  - [14, 14, 20, 10, 10, 20]
  - [30, 30, 42, 21, 21, 42]
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [24, 3, 2]]
  - [-1, 1, C3, [24]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C3, [32]]
head:
  - [[3, 5], 1, Detect, [nc, anchors]]
