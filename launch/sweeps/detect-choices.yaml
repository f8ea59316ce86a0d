# `detect`, and the same with one of its choices undone.
recipe: detect
metric: {name: val/map50, goal: maximize}
baseline: recipe
variants:
  recipe: {}
  from-scratch: {model.pretrained: false}
  yolo-backbone: {model.name: yolov5s, model.pretrained: false}
  anchors: {model.head: anchors}
  one-size: {data.start_size: 1}
  no-averaging: {train.average: 0}
  no-mosaic: {augment.mosaic: 0}
  constant-rate: {optim.schedule: constant}
