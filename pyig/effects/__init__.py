"""What the network uses: gradients through it, and the ablation test."""
