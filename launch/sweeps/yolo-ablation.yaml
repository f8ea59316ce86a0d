# Lv and Su's grid: each attention block, with and without C3TR.
recipe: yolov5-cbam-c3tr
metric: {name: val/map50, goal: maximize}
baseline: {model.attention: none, model.transformer: false}
parameters:
  model.attention: {values: [none, se, eca, cbam]}
  model.transformer: {values: [false, true]}
