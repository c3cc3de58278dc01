"""The signatures of users' functions."""

import functools
import inspect
from annotationlib import Format

# An annotation may name a type that is imported only for a type checker.
signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
