"""Calling a cone solver, in a way that a deadline or Ctrl-C can stop.

One step of a solver on a large program can take many seconds, in compiled code that nothing interrupts. So
such a program is solved in a process of its own, which is this module run as a script.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.errors import SolveError
from crc_compiler.programs.program import Block, Kind
from crc_compiler.resources import GRACE, OutOfTime, seconds_left, until

_SETTINGS = {"verbose": False, "equilibrate_min_scaling": 1e-9, "equilibrate_max_scaling": 1e9}
_TIME_LIMITS = {"SCS": "time_limit_secs", "OSQP": "time_limit", "HIGHS": "time_limit"}
_MOST_AT_HOME = 30_000  # coefficients of a program that is solved in this process, in well under a second
_CHILD = (
    "import sys; sys.path.insert(0, sys.argv[1]); from crc_compiler.programs.backends import serve; serve()"
)


class Outcome(Enum):
    SOLVED = "solved"
    STALLED = "stalled"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"


class Data(Protocol):
    """Minimise ½xᵀPx + qᵀx with b − Ax in the cones of `blocks`."""

    P: Any
    q: Array
    A: Any
    b: Array
    blocks: list[Block]


Answer = tuple[Any, ...]  # the outcome, x, the multipliers, and perhaps the slacks


def run(backend: Callable[..., Answer], data: Data, *options: Any) -> Answer:
    """Call a backend, and raise OutOfTime if it overruns the deadline."""
    if data.A.nnz + data.P.nnz <= _MOST_AT_HOME:
        return backend(data, *options)
    command = [sys.executable, "-P", "-c", _CHILD, str(Path(__file__).parents[2])]
    left = seconds_left()
    request = pickle.dumps((backend, data, options, time.time() + left))
    try:
        limit = max(left + GRACE / 2, 0) if left < np.inf else None
        done = subprocess.run(command, input=request, capture_output=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        raise OutOfTime from None
    if done.returncode:
        cause = (
            done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            or "it may have run out of memory"
        )
        raise SolveError(f"the cone solver stopped ({cause}); use method='auto', or fewer rows or features")
    answer = pickle.loads(done.stdout)  # written by `serve` below, and by nothing else
    if isinstance(answer, SolveError):
        raise answer
    return answer


def serve() -> None:
    """Answer one request of `run`."""
    backend, data, options, deadline = pickle.load(sys.stdin.buffer)
    with until(time.monotonic() + deadline - time.time()):
        try:
            answer = backend(data, *options)
        except SolveError as error:
            answer = error
    pickle.dump(answer, sys.stdout.buffer)


def _time_limit() -> float:
    """A solver checks its limit between steps, so it must aim to stop early."""
    return max(0.85 * seconds_left(), 1e-3)


def _factors_lightly(data: Data) -> bool:
    """Whether the factor's dense core is small. Clarabel's supernodal solver only loses time on those."""
    rows = np.sum(np.bincount(data.A.indices) > 4) + np.sum(np.diff(data.P.indptr) > 4)
    columns = np.sum(np.diff(data.A.indptr) + np.diff(data.P.indptr) > 4)
    return bool(min(rows, columns) <= 300 and data.A.nnz <= 300_000)


def by_clarabel(data: Data, extra: dict[str, Any], tolerance: float) -> Answer:
    import clarabel

    settings = clarabel.DefaultSettings()
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
    own = {"time_limit": _time_limit(), "direct_solve_method": "qdldl" if _factors_lightly(data) else "auto"}
    for name, value in (_SETTINGS | tolerances | own | extra).items():
        setattr(settings, name, value)
    cones: list[Any] = []
    for block in data.blocks:
        count, width = block.entries.shape
        match block.kind:
            case Kind.ZERO:
                cones.append(clarabel.ZeroConeT(count))
            case Kind.NONNEGATIVE:
                cones.append(clarabel.NonnegativeConeT(count))
            case Kind.NORM:
                cones += [clarabel.SecondOrderConeT(width)] * count
            case Kind.EXPONENTIAL:
                cones += [clarabel.ExponentialConeT()] * count
            case Kind.POWER:
                cones += map(clarabel.PowerConeT, block.alpha)  # type: ignore[arg-type]
    upper = sparse.triu(data.P, format="csc")
    result = clarabel.DefaultSolver(upper, data.q, data.A, data.b, cones, settings).solve()
    status = str(result.status)
    outcome = Outcome.SOLVED if status == "Solved" else Outcome.STALLED
    if "Infeasible" in status:
        outcome = Outcome.INFEASIBLE if "Primal" in status else Outcome.UNBOUNDED
    return outcome, np.array(result.x), np.array(result.z), np.array(result.s)


def by_cvxpy(data: Data, name: str, tolerance: float) -> Answer:
    import cvxpy as cp

    from crc_compiler.programs.to_cvxpy import constraint, multipliers

    x = cp.Variable(len(data.q))
    constraints = [constraint(block, x) for block in data.blocks]
    quadratic = cp.quad_form(x, data.P, assume_PSD=True) / 2 if data.P.nnz else 0
    problem = cp.Problem(cp.Minimize(data.q @ x + quadratic), constraints)
    options = {"eps_abs": tolerance, "eps_rel": tolerance} if name in ("SCS", "OSQP") else {}
    if name in _TIME_LIMITS and seconds_left() < np.inf:
        options[_TIME_LIMITS[name]] = _time_limit()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the certificate says how accurate the result is
            problem.solve(solver=name, **options)
    except cp.SolverError as error:
        if _time_limit() < GRACE:  # some solvers report their time limit as a failure
            return Outcome.STALLED, np.full(x.size, np.nan), np.zeros(len(data.b))
        raise SolveError(
            f"the solver {name!r} failed ({error}); leave `solver` at its default, or choose one of "
            f"{', '.join(cp.installed_solvers())} that takes this program's cones"
        ) from None
    if x.value is None or any(c.dual_value is None for c in constraints):
        outcome = Outcome.INFEASIBLE if "infeasible" in problem.status else Outcome.STALLED
        outcome = Outcome.UNBOUNDED if "unbounded" in problem.status else outcome
        return outcome, np.full(x.size, np.nan), np.zeros(len(data.b))
    duals = [multipliers(block, c) for block, c in zip(data.blocks, constraints, strict=True)]
    outcome = Outcome.SOLVED if problem.status == cp.OPTIMAL else Outcome.STALLED
    return outcome, x.value, np.concatenate([np.zeros(0), *duals])
