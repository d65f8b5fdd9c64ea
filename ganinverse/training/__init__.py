"""The training loop, and the losses and data handling that the methods share.

A method defines an `Objective` and passes it to `train_model`. Nothing here imports a method.
"""
