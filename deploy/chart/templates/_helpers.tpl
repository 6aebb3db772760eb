{{/* The account named .name, with the rules .namespaced in the release's namespace and .everywhere beyond it. */}}
{{- define "varve.account" }}
{{- /* All pods but the operator's and the inventory's outlast the release, and so must their accounts. */}}
{{- $annotations := ternary (dict "helm.sh/resource-policy" "keep") dict (not (has .name (list "varve-operator" "varve-inventory"))) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ dict "name" .name "namespace" .namespace "annotations" $annotations | toJson }}
{{- range $kind, $rules := dict "Role" .namespaced "ClusterRole" .everywhere }}
{{- if $rules }}
{{- $metadata := dict "name" $.name "annotations" $annotations }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" $.namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{ toJson $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects: [{kind: ServiceAccount, name: {{ $.name }}, namespace: {{ $.namespace | quote }}}]
{{- end }}
{{- end }}
{{- end }}
