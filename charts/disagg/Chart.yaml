apiVersion: v2
name: disagg
description: An operator for LLM serving with prefill and decode on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
annotations:
  artifacthub.io/license: Apache-2.0
# For optional types in validation rules.
kubeVersion: ">=1.30.0-0"
