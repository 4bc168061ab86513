"""The modules that a transformer is built from: attention, MLPs, experts, norms, positions and heads."""
