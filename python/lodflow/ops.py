"""Every registered operator, a plug-in's too, as a function that adds it to the current program.

Inputs and attributes have the names of the operator's schema, which `help(ops.lstm)` shows. A
function returns the operator's main output. With `outputs=("Hidden", "Cell")` it returns those as a
tuple, and with `into=variable` it overwrites that variable, as the body of a loop must.

`maximum`, `minimum` and `rms_norm` are here too, and add several operators each.
"""

from lodflow import _operators

__getattr__ = _operators.function
__dir__ = _operators.listed
