"""A newsvendor who trusts the observed demands only up to a φ-divergence."""

import cvxpy as cp
import numpy as np

import crc_compiler as crc

demand = np.array([20, 35, 50, 65, 80, 120])
seen = np.array([0.1, 0.2, 0.3, 0.2, 0.15, 0.05])  # how often
cost, price, radius = 4, 10, 0.1

order = cp.Variable(nonneg=True)
loss = cost * order - price * cp.minimum(order, demand)

worst = {}
for phi in ("xlogx(Q)", "-log(Q)", "(Q - 1)^2", "(sqrt(Q) - 1)^2", "abs(Q - 1)"):
    ball = crc.divergence(f"indicator(E[{phi}] <= r)")
    risk, constraints = ball.to_cvxpy(loss, probabilities=seen, r=radius)
    worst[phi] = cp.Problem(cp.Minimize(risk), constraints).solve(solver="CLARABEL")
    print(f"phi = {phi:16} order {order.value:5.1f}  worst mean profit {-worst[phi]:6.1f}")
