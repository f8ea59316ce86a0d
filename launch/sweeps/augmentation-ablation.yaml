# Dai and Liu's three baselines, with and without augmentation.
recipe: incept-ema-densenet
metric: {name: val/accuracy, goal: maximize}
parameters:
  model.attention: {value: none}
  model.name: {values: [googlenet, densenet121, resnet50]}
  augment.enabled: {values: [false, true]}
