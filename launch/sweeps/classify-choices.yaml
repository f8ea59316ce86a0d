# `classify`, and the same with one of its choices undone.
recipe: classify
metric: {name: val/accuracy, goal: maximize}
baseline: recipe
variants:
  recipe: {}
  from-scratch: {model.pretrained: false}
  nothing-frozen: {model.freeze: 0}
  one-size: {data.start_size: 1}
  no-smoothing: {train.label_smoothing: 0}
  no-averaging: {train.average: 0}
  no-augmentation: {augment.enabled: false}
  constant-rate: {optim.schedule: constant}
  sgd: {optim.name: sgd, optim.lr: 0.05, optim.weight_decay: 0.0001}
