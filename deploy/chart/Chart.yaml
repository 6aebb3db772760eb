apiVersion: v2
name: varve
description: Erasure-coded block storage over NVMe/TCP
type: application
version: 0.1.0
appVersion: 0.1.0
# The webhook uses match conditions, and the CRDs optional fields in CEL.
kubeVersion: ">=1.30.0-0"
