"""Runs a deployment as local processes: what Kubernetes does for it on a cluster."""
