"""Builds the Kubernetes manifests for a DisaggDeployment. No I/O."""
