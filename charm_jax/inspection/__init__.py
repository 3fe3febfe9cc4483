"""Shows what a program would do, without running it.

`explanation.py` has `explain`, which finds the operators' calls in a trace. `attention_record.py`
and `linear_record.py` describe one call of each, and `report.py` prints it. `compilation.py` has
`compile_for`, which compiles a program for GPUs that are not here.
"""

from charm_jax.inspection.compilation import compile_for
from charm_jax.inspection.explanation import explain

__all__ = ["compile_for", "explain"]
