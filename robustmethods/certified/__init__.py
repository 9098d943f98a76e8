"""The row `certified`: interval-bound training on the labels of the `tuned` teacher."""
