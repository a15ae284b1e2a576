"""A request becomes tokens and image spans."""
