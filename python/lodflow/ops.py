"""Every registered operator, a plug-in's too, as a function that adds it to the current program.

Inputs and attributes have the names of the operator's schema, which `help(ops.lstm)` shows. A
function returns the operator's main output. With `outputs=("Hidden", "Cell")` it returns those as a
tuple, and with `into=variable` it overwrites that variable, as the body of a loop must.
"""


def __getattr__(name: str) -> object:
    from lodflow import _operators

    return _operators.function(name)


def __dir__() -> list[str]:
    from lodflow import _operators

    return _operators.listed()
