"""The classifier whose worst mean hinge loss is least, over all ways of moving the rows at a mean cost ε.

Moving a row by d costs f(d). With g = f*, that worst loss is the least
λ·ε + mean pos(1 − margin + λ·g(y·w/λ)) over λ ≥ 0. These costs are even, so y drops out of g.
"""

import cvxpy as cp
import numpy as np

import crc_compiler as crc

random = np.random.default_rng(0)
y = random.choice([-1, 1], 80)
X = random.normal(size=(80, 3)) + np.outer(y, [1, 0.5, 0])
epsilon = 0.05

w, b, lam = cp.Variable(3), cp.Variable(), cp.Variable(nonneg=True)
margin = cp.multiply(y, X @ w + b)

worst = {}
for cost in ("norm(d)", "norm(d)^2", "huber(norm(d), 0.5)"):
    reach, constraints = crc.conjugate(cost).perspective(w, lam)
    objective = lam * epsilon + cp.mean(cp.pos(1 - margin + reach))
    worst[cost] = cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")
    print(f"cost {cost:20} worst loss {worst[cost]:.4f}  w = {w.value.round(2)}")
