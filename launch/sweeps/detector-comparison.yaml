# The seven detectors that Lv and Su compare.
recipe: yolov5-cbam-c3tr
metric: {name: val/map50, goal: maximize}
baseline: yolov5
variants:
  ssd: {model.name: ssd, model.attention: none, model.transformer: false}
  yolov3: {model.name: yolov3, model.attention: none, model.transformer: false}
  yolov4: {model.name: yolov4, model.attention: none, model.transformer: false}
  yolov5: {model.name: yolov5s, model.attention: none, model.transformer: false}
  mga-yolo: {model.name: mga-yolo, model.attention: none, model.transformer: false}
  btc-yolov5: {model.name: btc-yolov5, model.attention: none, model.transformer: false}
  yolov5-cbam-c3tr: {model.name: yolov5s, model.attention: cbam, model.transformer: true}
