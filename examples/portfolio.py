"""A softly robust constraint in a cvxpy model that has nothing to do with learning.

The portfolio must return `floor` or more if the estimated means are right. If they are too high by d, it may
fall short by f(d):  (mean − d)·x ≥ floor − f(d) for every d,  which is  mean·x − g(x) ≥ floor.
"""

import cvxpy as cp
import numpy as np

import crc_compiler as crc

# Four made-up assets, in per cent a year.
mean = np.array([2.0, 4.0, 6.0, 9.0])
volatility = np.array([1.0, 6.0, 12.0, 22.0])
standard_error = np.array([0.1, 1.0, 2.0, 4.0])
floor = 3.0

g = crc.compile("""
param slack: nonnegative = 0.15  # the shortfall forgiven for each standard error
param Sigma: covariance
discount f(d) = slack * r if r <= 2 else inf where r = mahalanobis(d, Sigma)
""").regularizer
print("g(s) =", g)

for name, slack in [("nominal", np.inf), ("softly robust", 0.15), ("robust", 0)]:
    x = cp.Variable(4, nonneg=True)
    margin, cones = g.to_cvxpy(x, slack=slack, Sigma=standard_error**2)
    constraints = [cp.sum(x) == 1, mean @ x - margin >= floor, *cones]
    problem = cp.Problem(cp.Minimize(cp.norm(cp.multiply(volatility, x))), constraints)
    problem.solve(solver="CLARABEL")
    print(f"{name:14} volatility {problem.value:5.2f}  weights {x.value.round(2)}")
