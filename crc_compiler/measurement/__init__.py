"""From observed rows to the true rows' means and covariances; variance weights; replicates."""
