"""A PEFT folder becomes changes to the base's tensors, then the form that the device's slots take."""
