"""The portfolios of least CVaR and least EVaR that reach a mean return, on simulated scenarios."""

import cvxpy as cp
import numpy as np

import crc_compiler as crc

random = np.random.default_rng(0)
returns = np.linspace(0.02, 0.1, 5) + np.linspace(0.02, 0.2, 5) * random.standard_t(5, (400, 5))
level, floor = 0.95, 0.05

x = cp.Variable(5, nonneg=True)
feasible = [cp.sum(x) == 1, returns.mean(axis=0) @ x >= floor]

least = {}
for name in ("cvar", "evar"):
    risk, constraints = crc.risk(f"{name}(X, p)").to_cvxpy(-returns @ x, p=level)
    least[name] = cp.Problem(cp.Minimize(risk), feasible + constraints).solve(solver="CLARABEL")
    print(f"{name} {least[name]:.4f}  weights {x.value.round(2)}")
