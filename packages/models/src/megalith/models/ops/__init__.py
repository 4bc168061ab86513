"""The operators that the layers are computed with. Every choice between devices and kernels is made here."""
