"""Linear programs over non-negative variables, solved by GLOP."""

import numpy as np
from ortools.linear_solver.python import model_builder_helper as glop
from scipy import sparse

from rota_scheduler.arrays import Floats
from rota_scheduler.solver.model import run

PARAMETERS = """use_dual_simplex:true use_preprocessing:false use_scaling:false change_status_to_imprecise:false
    primal_feasibility_tolerance:1e-10 dual_feasibility_tolerance:1e-10"""
"""Callers scale their own rows: GLOP's scaling is misled by entries that are rounding noise."""


def maximise(objective: Floats, matrix: sparse.csr_matrix, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """The best x with `lower <= matrix @ x <= upper`, and the rows' dual values. The program must have an optimum."""
    model = glop.ModelBuilderHelper()
    count = len(objective)
    model.fill_model_from_sparse_data(np.zeros(count), np.full(count, np.inf), objective, lower, upper, matrix)
    model.set_maximize(True)
    solver = run(model, "glop", PARAMETERS)
    if not solver.has_solution():
        raise ArithmeticError(f"GLOP ended with {solver.status()}")
    return np.maximum(solver.variable_values(), 0.0), solver.dual_values()
