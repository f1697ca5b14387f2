"""The control plane on a simulated network, with a virtual clock."""
