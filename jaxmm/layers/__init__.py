"""The layers that every model family shares. They are built with abstract weights and filled at load."""
