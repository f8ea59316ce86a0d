# Lv and Su's open question: their detector, and plain YOLOv5, under the head of the detectors that came after.
recipe: yolov5-cbam-c3tr
metric: {name: val/map50, goal: maximize}
baseline: {variant: yolov5, model.head: anchors}
variants:
  yolov5: {model.attention: none, model.transformer: false}
  yolov5-cbam-c3tr: {model.attention: cbam, model.transformer: true}
parameters:
  model.head: {values: [anchors, anchor-free]}
  train.seed: {values: [0, 1, 2]}
