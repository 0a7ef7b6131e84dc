"""The optimizers. Each family has one file, with its rule, its direction and its factory.

In the equations `g` is the gradient, `p` the parameter, `lr` the learning rate (a number or a
function of the step), and `t` counts updates from 1.
"""
