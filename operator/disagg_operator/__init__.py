"""Turns a DisaggDeployment into Kubernetes objects and keeps them that way."""
