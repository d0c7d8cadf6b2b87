"""Upper and lower bounds on the optimum."""
