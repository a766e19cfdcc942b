"""The built-in autoscaler: read the routers, learn, forecast, share out the budget.

`policy` and all that it imports take the time as an argument and do no I/O, so a simulation runs
them unchanged. `service` connects them to the cluster.
"""
