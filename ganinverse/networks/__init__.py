"""Network architectures. They operate on standardized values and contain no training code.

A network that is saved by its `arguments` takes the plain shape that files store. Its submodule
names are ``state_dict`` keys in those files, and must not change.
"""
