"""How we stand in front of torch, and notice when it has changed. Importing this does not import torch."""
