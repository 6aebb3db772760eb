{{- range $name, $rules := tpl (.Files.Get "permissions.yaml") . | fromYaml }}
{{- include "varve.account" (merge (dict "name" $name "namespace" $.Release.Namespace) $rules) }}
{{- end }}
---
# Whoever may view a namespace may see how full its volumes are.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: varve-metrics-reader
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules: [{apiGroups: [metrics.simplyblock.io], resources: ["*"], verbs: [get, list]}]
