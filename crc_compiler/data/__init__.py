"""Training data: one `Dataset`, in memory or on Dask."""
