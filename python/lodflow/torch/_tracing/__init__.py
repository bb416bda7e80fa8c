"""From a step that is written in PyTorch to a program. Each module uses only those above it.

errors        what stops a trace
trees         nested tuples, lists and dicts of tensors
graph         the record of a step
values        tensors of the step as nodes of that graph, with their arithmetic
translations  PyTorch's operators in terms of those values
composites    PyTorch's fused functions in terms of its plain ones
guards        what a step can read besides its arguments, and the check that it is unchanged
watcher       follows the step's Python code, for the guards and for side effects
memories      finds the value of a tensor, through views and writes in place
gradients     the backward methods of custom autograd Functions
tensors       joins those two
integers      operators on integer inputs
selections    elements that a mask selects
sizes         follows the step's use of the batch size
functions     follows its calls of PyTorch's functions
dispatch      follows its operators
recorder      runs it once under all of these
trace         records it at two batch sizes, and so for all
operations    what each node of the graph is in lodflow and in PyTorch
program       writes the program
compiled      runs it
"""
