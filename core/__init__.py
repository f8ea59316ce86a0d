"""leafgrid: from a folder of leaf photos to an ablation table. The commands are in `leafgrid.launch`."""

__version__ = "0.1.0"
