"""Running a PyTorch network and feeding it: hooks, layers, receptive fields, images and folders."""
